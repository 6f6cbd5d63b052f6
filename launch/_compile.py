"""Compiles the search from shapes alone, for a mesh whose devices need not be present."""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._search import Model, search_prompts
from static_dist.launch import _program
from static_dist.models import _checkpoint_shapes as checkpoint_shapes
from static_dist.retrieval import _untrained_model as untrained_model
from static_dist.sharding import Plan, _place_shapes as place_shapes

PROMPT_TOKENS = 16


def checkpoint_model(plan: Plan, mesh: Mesh, name: str, dtype: str) -> Model:
    """A checkpoint's model, with shapes for weights. Which tokens stand for the codes changes no shape."""
    constraint, _ = place_shapes(plan._outline, mesh)
    checkpoint = checkpoint_shapes(name, mesh=mesh, dtype=dtype)
    if constraint.vocab_size > checkpoint.vocab_size:
        raise ValueError(
            f"the index has {constraint.vocab_size:,} codes a level, but {name} has only "
            f"{checkpoint.vocab_size:,} tokens; give the checkpoint that this index is for"
        )
    tokens = np.arange(constraint.length * constraint.vocab_size) % checkpoint.vocab_size
    return checkpoint.model(constraint, token_map=tokens.reshape(constraint.length, -1))


def trace_search(plan: Plan, mesh: Mesh, beam_size: int, model: Model | None = None) -> jax.stages.Traced:
    """The search of the planned index, around `model` or else the bundled transformer."""
    constraint, layout = place_shapes(plan._outline, mesh)
    model = model or untrained_model(constraint.length, constraint.vocab_size)
    batch_axes, _ = layout.split(plan.batch_size, 1)
    copied = NamedSharding(mesh, PartitionSpec())
    by_request = NamedSharding(mesh, PartitionSpec(batch_axes or None))

    def shape_on_mesh(weight: np.ndarray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=getattr(weight, "sharding", copied))

    params = jax.tree.map(shape_on_mesh, model.params)
    prompts = jax.ShapeDtypeStruct((plan.batch_size, PROMPT_TOKENS), np.int32, sharding=by_request)
    lengths = jax.ShapeDtypeStruct((plan.batch_size,), np.int32, sharding=by_request)
    search = jax.jit(
        functools.partial(search_prompts, model, beam_size=beam_size), keep_unused=True, out_shardings=copied
    )
    return search.trace(params, constraint, prompts, lengths)


def compile_search(plan: Plan, mesh: Mesh, beam_size: int, model: Model | None = None) -> jax.stages.Compiled:
    try:
        return trace_search(plan, mesh, beam_size, model).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"the compiler refused the search: {str(error).splitlines()[0]}") from None


def count_collectives(compiled: jax.stages.Compiled) -> dict[str, int]:
    return dict(_program.count(compiled.as_text() or "").collectives)
