"""A request's rules and boosts under each of `hf`'s entry points."""

import importlib

import numpy as np
import pytest

import static_dist as sd
from tests import checkpoints, support

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
hf = importlib.import_module("static_dist.hf")
pytestmark = pytest.mark.torch

IDS = np.unique(checkpoints.catalog(), axis=0)
BIDS = np.random.default_rng(1).uniform(0, 6, len(IDS)).astype(np.float32)
PROMPTS = [[5, 14, 12], [18, 19, 16]]


@pytest.fixture(scope="module")
def placed():
    return support.place(sd.build_index(IDS, checkpoints.CODES, fields={"bid": BIDS}), None)


def test_a_boosted_search_equals_the_jax_one(tiny, placed):
    from tests.hf.test_search import assert_same, plain_step

    model, table = tiny("llama")
    boosted = placed.restrict(boost=["bid", "-bid"], where=[None, "bid < 4"])
    options = {"beam_size": 12, "token_map": table, "token_log_probs": True}
    result = hf.beam_search(model, boosted, PROMPTS, **options)
    step, cache, first_logits = plain_step(model, PROMPTS)
    assert_same(result, sd.beam_search(step, None, cache, boosted, first_logits, **options))
    assert result.boosts.all()
    # An untrained model prefers no ID by enough for a narrow beam to prove it. One with room to spare does.
    whole = hf.beam_search(model, boosted, PROMPTS, beam_size=len(IDS) + 1, token_map=table)
    assert whole.certain.tolist() == [len(IDS), (BIDS < 4).sum()]

    with pytest.raises(ValueError, match="boost"):
        hf.sample(model, boosted, PROMPTS, key=0, token_map=table)
    with pytest.raises(ValueError, match="boost"):
        hf.LogitsProcessor(boosted, token_map=table)


@pytest.mark.slow
def test_filters_in_sampling_scoring_and_generate(tiny, placed):
    model, table = tiny("llama")
    first_code = int(IDS[10, 0])
    constraint = placed.restrict(
        where=["bid < 1", None], allow=[None, range(10, 40)], prefix=[None, [first_code]]
    )
    remaining = [IDS[BIDS < 1], IDS[10:40][IDS[10:40, 0] == first_code]]

    temperature = torch.tensor([0.5, 2], device=model.device)
    options = {"num_samples": 5, "temperature": temperature, "token_log_probs": True}
    drawn = hf.sample(model, constraint, PROMPTS, key=0, token_map=table, **options)
    scored = hf.score(model, constraint, PROMPTS, ids=drawn.tokens, token_map=table)
    assert drawn.valid.all() and scored.allowed.all()
    np.testing.assert_allclose(drawn.token_log_probs, scored.token_log_probs, atol=1e-3)

    processor = hf.LogitsProcessor(constraint, token_map=table)
    prompts = torch.tensor(PROMPTS, device=model.device)
    output = model.generate(
        prompts, logits_processor=[processor], max_new_tokens=4, num_beams=3, num_return_sequences=3
    )
    generated = processor.result(output, prompts)
    assert generated.certain.tolist() == [0, 0]
    for request, prompt in enumerate(PROMPTS):
        expected = dict(checkpoints.beam_search(model, prompt, remaining[request], table, len(IDS)))
        by_sample = [expected[tuple(row)] for row in drawn.tokens[request].tolist()]
        np.testing.assert_allclose(drawn.scores[request], by_sample, atol=1e-3)
        found = generated.tokens[request][generated.valid[request]].tolist()
        plain = checkpoints.beam_search(model, prompt, remaining[request], table, 3)
        assert [tuple(row) for row in found] == [one_id for one_id, _ in plain]
