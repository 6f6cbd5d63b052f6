"""Runs a checkpoint under a constraint, as `decode` does."""

import functools

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from static_dist._search import search_prompts
from tests import checkpoints, support


def compiled(checkpoint, constraint, table, prompts=checkpoints.PROMPTS, *, mesh=None, offsets=0, **options):
    """The search's program, and its arguments. With a `seed`, it samples."""
    normalize = options.get("normalize", "vocab")
    model = checkpoint.model(constraint, token_map=table, offsets=offsets, normalize=normalize)
    inputs = (*checkpoints.padded(prompts), np.arange(len(prompts), dtype=np.uint32))
    if mesh is not None:
        inputs = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec("data")))
    arguments = (model.params, constraint, *inputs)
    return jax.jit(functools.partial(search_prompts, model, **options)).lower(*arguments).compile(), arguments


def search(*arguments, **options):
    program, inputs = compiled(*arguments, **options)
    return jax.device_get(program(*inputs))


def assert_found(result, expected, tolerance=1e-4):
    """`expected` has [(ID, score)] for each request."""
    assert not result.saw_nan.any()
    for request, beams in enumerate(expected):
        found = support.found(result, request)
        assert [one_id for one_id, _ in found] == [one_id for one_id, _ in beams]
        np.testing.assert_allclose([s for _, s in found], [s for _, s in beams], rtol=0, atol=tolerance)
