"""`hf.score` against transformers' logits, taken with no cache."""

import importlib

import numpy as np
import pytest

import static_dist as sd
from tests import checkpoints, reference, support

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
hf = importlib.import_module("static_dist.hf")
pytestmark = pytest.mark.torch

IDS = np.unique(checkpoints.catalog(), axis=0)[::5][:12]
PROMPTS = checkpoints.PROMPTS


@pytest.mark.parametrize(
    ("kind", "normalize"), [("llama", "vocab"), pytest.param("t5", "allowed", marks=pytest.mark.slow)]
)
def test_ids_in_several_groups_score_as_in_a_plain_search(tiny, monkeypatch, kind, normalize):
    monkeypatch.setattr("static_dist.hf._score.MOST_TOKENS_A_GROUP", 5 * IDS.shape[1])
    model, table = tiny(kind)
    constraint = support.place(sd.build_index(IDS[1:], checkpoints.CODES), None)
    ids = torch.tensor([[*IDS.tolist(), [-1] * IDS.shape[1]]] * len(PROMPTS))
    result = hf.score(model, constraint, PROMPTS, ids=ids, token_map=table, normalize=normalize)
    assert result.model_calls == 3 and result.saw_nan.tolist() == [False] * len(PROMPTS)
    for request, prompt in enumerate(PROMPTS):
        by_id = dict(checkpoints.beam_search(model, prompt, IDS[1:], table, len(IDS), normalize=normalize))
        expected = [by_id.get(tuple(row), -np.inf) for row in ids[request].tolist()]
        np.testing.assert_allclose(result.scores[request], expected, atol=1e-3)


def test_sequences_under_no_constraint(tiny):
    model, _ = tiny("llama")
    rows = [[7, 3, 9], [5], [2, 2]]
    padded = [row + [-1] * (3 - len(row)) for row in rows]
    result = hf.score(model, None, PROMPTS, ids=[padded] * len(PROMPTS))
    assert result.allowed.all() and result.model_calls == 1
    for request, prompt in enumerate(PROMPTS):
        for number, row in enumerate(rows):
            logits = checkpoints.logits_after(model, prompt, np.array([row]))[0].tolist()
            expected = [reference.log_softmax(logits[at])[token] for at, token in enumerate(row)]
            np.testing.assert_allclose(
                result.token_log_probs[request, number, : len(row)], expected, atol=1e-3
            )
