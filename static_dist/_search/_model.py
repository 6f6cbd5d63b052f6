"""What `decode --model=module:factory` expects of a model."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist._beams import SearchResult
from static_dist._constraint import Constraint
from static_dist._index import Index
from static_dist._reorder import Reorder
from static_dist._sampling import sample
from static_dist._search import StepFunction, beam_search


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """What `factory(index, mesh)` returns. With a grammar, that stands in the index's place.

    `prefill(params, prompts, lengths)` gets int32 prompts [batch, width], padded with zeros on the right, and
    their lengths [batch]. It returns `(first_logits, step_params, cache)` for `beam_search`, which also gets
    `step`, `offsets` and `reorder`.
    """

    params: Any  # a pytree of arrays
    prefill: Callable[[Any, jax.Array, jax.Array], tuple[jax.Array, Any, Any]]
    step: StepFunction
    vocab_size: int  # prompt tokens must be below this
    offsets: int | Sequence[int] = 0
    reorder: Reorder | None = None


def search_prompts(
    model: Model,
    params: Any,
    constraint: Constraint,
    prompts: jax.Array,
    lengths: jax.Array,
    places: Any = None,
    *,
    seed: int | None = None,
    **options: Any,
) -> SearchResult:
    """Samples if there is a seed, with a key for each request's place in its file."""
    output = model.prefill(params, prompts, lengths)
    if not isinstance(output, tuple | list) or len(output) != 3:
        raise ValueError("the model's prefill must return (first_logits, step_params, cache)")
    logits, step_params, cache = output
    if seed is not None:
        options["key"] = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(np.uint32(seed)), places)
    return (beam_search if seed is None else sample)(
        model.step,
        step_params,
        cache,
        constraint,
        logits,
        offsets=model.offsets,
        reorder=model.reorder,
        **options,
    )


def load_model(name: str, index: Index | Constraint, mesh: Mesh) -> Model:
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise ValueError(f"--model must look like module:factory, not {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"--model={name}: {error}") from None
    if not callable(factory := getattr(module, attribute, None)):
        raise ValueError(f"--model={name}: the module has no function {attribute!r}")
    if not isinstance(model := factory(index, mesh), Model):
        raise ValueError(f"--model={name} must return a static_dist.launch.Model, not {type(model).__name__}")
    return model
