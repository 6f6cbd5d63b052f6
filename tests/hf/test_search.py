"""`hf.beam_search` and `hf.sample` against plain searches over transformers' logits, taken with no cache."""

import numpy as np
import pytest

import static_dist as sd
from tests import checkpoints, support

torch = pytest.importorskip("torch", reason="needs the torch extra; see make test-torch")
transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("static_dist.hf")
pytestmark = pytest.mark.torch

IDS = checkpoints.catalog()
PROMPTS = checkpoints.PROMPTS
BEAMS = 5


@pytest.fixture(scope="module")
def constraint():
    return support.place(sd.build_index(IDS, checkpoints.CODES), None)


def assert_found(result, expected, request, tolerance=1e-3):
    found = support.found(result, request)
    assert [one_id for one_id, _ in found] == [one_id for one_id, _ in expected]
    np.testing.assert_allclose(
        [score for _, score in found], [score for _, score in expected], atol=tolerance
    )


def assert_plain(result, model, table, *, prompts=PROMPTS, ids=IDS, beam_size=BEAMS, **options):
    for request, prompt in enumerate(prompts):
        assert_found(
            result, checkpoints.beam_search(model, prompt, ids, table, beam_size, **options), request
        )


@pytest.mark.parametrize("normalize", ["vocab", "level", "allowed"])
@pytest.mark.parametrize("kind", checkpoints.KINDS)
def test_each_family_equals_the_plain_search(tiny, constraint, kind, normalize):
    model, table = tiny(kind)
    result = hf.beam_search(model, constraint, PROMPTS, beam_size=BEAMS, token_map=table, normalize=normalize)
    assert_plain(result, model, table, normalize=normalize)
