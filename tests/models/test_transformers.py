"""The JAX models beside transformers' own."""

import functools

import jax
import numpy as np
import pytest

from static_dist import models
from tests import checkpoints

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda kind: checkpoints.write(tmp_path_factory.mktemp(kind), kind))


def assert_same_logits(folder, prompts=checkpoints.PROMPTS, tolerance=1e-4, **options):
    checkpoint = models.load_checkpoint(folder, **options)
    theirs = checkpoints.load_torch(folder)
    outputs = np.random.default_rng(0).integers(0, checkpoint.vocab_size, (len(prompts), 12))
    logits = jax.jit(checkpoint.logits)(checkpoint.params, *checkpoints.padded(prompts), outputs)
    for prompt, output, got in zip(prompts, outputs, np.asarray(logits), strict=True):
        np.testing.assert_allclose(
            got, checkpoints.logits_after(theirs, prompt, [output[:-1]])[0], atol=tolerance
        )


@pytest.mark.parametrize("kind", checkpoints.JAX_KINDS)
def test_logits(folder_of, kind):
    assert_same_logits(folder_of(kind))
