"""A family's two passes as the functions that a search calls, with the output layer on top."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._constraint import Position
from static_dist._search import CodesOnly
from static_dist.models._attention import Cache, Context
from static_dist.models._layers import Params, linear, soft_cap
from static_dist.models._llama import Llama
from static_dist.models._pool import PagedMemory
from static_dist.models._t5 import T5
from static_dist.models._weights import MODEL_AXIS

Family = Llama | T5


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shared:
    """What the search hands to each step unchanged."""

    params: Params
    context: Context
    code_tokens: TokenLayout | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedForCodes(Shared, CodesOnly):
    """That of a model which a search must not normalize over the vocabulary."""


@dataclasses.dataclass(frozen=True)
class Passes:
    """With a `code_count`, the steps read codes and give logits for codes, so the search needs no token map."""

    family: Family
    length: int  # of an output
    code_count: int | None = None

    def prefill(
        self,
        params: Params,
        prompts: jax.Array | PagedMemory,
        lengths: jax.Array,
        code_tokens: TokenLayout | None = None,
        shared: type[Shared] = Shared,
    ) -> tuple[jax.Array, Shared, Cache]:
        if not isinstance(prompts, PagedMemory):
            prompts, lengths = self._checked_prompts(prompts, lengths)
        logits, context, cache = _compiled(Passes._prefill, self, prompts, lengths, params, code_tokens)
        return logits, shared(params, context, code_tokens), cache

    def step(
        self, shared: Shared, cache: Cache, tokens: jax.Array, position: Position
    ) -> tuple[jax.Array, Cache]:
        logits, cache = self.step_many(shared, cache, tokens[..., None], position)
        return logits[:, :, 0], cache

    def step_many(
        self, shared: Shared, cache: Cache, tokens: jax.Array, position: Position
    ) -> tuple[jax.Array, Cache]:
        if np.ndim(cache.ancestors) != 3 or tokens.shape[:2] != cache.ancestors.shape[:2]:
            raise ValueError("the cache has not followed the beams; give the search reorder=model.reorder")
        return _compiled(Passes._step_many, self, tokens, jnp.asarray(position, jnp.int32), shared, cache)

    def reorder(self, cache: Cache, parents: jax.Array) -> Cache:
        return _with_auto_axes(lambda parents, cache: cache.follow(parents), parents, cache)

    def teacher_forced(
        self, params: Params, prompts: ArrayLike, lengths: ArrayLike, outputs: ArrayLike
    ) -> jax.Array:
        checked = self._checked_prompts(prompts, lengths)
        outputs = self._checked_tokens("outputs", outputs)
        if len(outputs) != len(checked[0]):
            raise ValueError(
                f"outputs must have a row for each of {len(checked[0])} prompts, not {len(outputs)}"
            )
        return _compiled(Passes._teacher_forced, self, *checked, outputs, params)

    def _checked_prompts(self, prompts: ArrayLike, lengths: ArrayLike) -> tuple[jax.Array, jax.Array]:
        tokens = self._checked_tokens("prompts", prompts)
        batch, width = tokens.shape
        counts = _as_array(lengths)
        if counts.shape != (batch,) or counts.dtype.kind not in "iu":
            raise ValueError(f"lengths must be {batch} integers, not {counts.dtype}{list(counts.shape)}")
        if isinstance(counts, np.ndarray) and not 0 <= counts.min() <= counts.max() <= width:
            raise ValueError(f"lengths must be from 0 to the prompts' width, {width}")
        return tokens, jnp.asarray(counts, jnp.int32)

    def _checked_tokens(self, name: str, tokens: ArrayLike) -> jax.Array:
        """The values are checked only if they are on the host. Negative ones are taken for padding."""
        array = _as_array(tokens)
        if array.ndim != 2 or not array.size or array.dtype.kind not in "iu":
            raise ValueError(f"{name} must be integers [batch, tokens], not {array.dtype}{list(array.shape)}")
        if isinstance(array, np.ndarray) and array.max() >= self.family.vocab_size:
            raise ValueError(
                f"{name} have the token {array.max()}, but the model has only {self.family.vocab_size} tokens"
            )
        return jnp.asarray(array, jnp.int32)

    def _prefill(
        self,
        prompts: jax.Array | PagedMemory,
        lengths: jax.Array,
        params: Params,
        code_tokens: TokenLayout | None,
    ) -> tuple[jax.Array, Context, Cache]:
        if isinstance(prompts, PagedMemory):
            hidden, context = self.family.after_pages(params, prompts, lengths)
        else:
            hidden, context = self.family.prefill(params, prompts, lengths)
        steps = max(1, self.length - 1)  # an output's last token is never fed
        cache = Cache.empty(context.prefix.shape, len(lengths), steps)
        return self._logits(params, hidden, 0, code_tokens)[:, 0, 0], context, cache

    def _step_many(
        self, tokens: jax.Array, position: jax.Array, shared: Shared, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        step = position - 1
        count = tokens.shape[2]
        if shared.code_tokens is not None:
            levels = step + jnp.arange(count, dtype=jnp.int32)[None, None]
            tokens = shared.code_tokens.tokens(tokens, levels, range(self.length))
        cache = cache.claim(step, count)
        hidden, cache = self.family.extend(shared.params, shared.context, cache, tokens, step)
        return self._logits(shared.params, hidden, position, shared.code_tokens), cache

    def _teacher_forced(
        self, prompts: jax.Array, lengths: jax.Array, outputs: jax.Array, params: Params
    ) -> jax.Array:
        # The gradient of a choice among unstacked layers would hold zeros for every layer not chosen.
        params = jax.tree.map(
            lambda weight: jnp.stack(weight) if isinstance(weight, tuple) else weight,
            params,
            is_leaf=lambda node: isinstance(node, tuple),
        )
        first, shared, cache = self.prefill(params, prompts, lengths)
        if self.length == 1:
            return first[:, None]
        rest, _ = self.step_many(shared, cache, outputs[:, None, :-1], 1)
        return jnp.concatenate([first[:, None], rest[:, 0]], axis=1)

    def _logits(
        self, params: Params, hidden: jax.Array, position: Position, code_tokens: TokenLayout | None
    ) -> jax.Array:
        """float32 [B, K, T, columns] for the output's tokens from number `position` on."""
        matrix = params["unembedding" if "unembedding" in params else "embedding"]
        cap = self.family.logit_cap
        if code_tokens is None:
            return soft_cap(
                linear(hidden, matrix)[..., : self.family.vocab_size], cap
            )  # less a split's padding
        codes = jnp.arange(self.code_count, dtype=jnp.int32)
        by_level = []
        for ahead in range(hidden.shape[2]):
            tokens = code_tokens.tokens(codes, position + ahead, range(self.length))
            logits = linear(hidden[:, :, ahead], jnp.take(matrix, tokens, axis=0, mode="clip"))
            by_level.append(jnp.where(tokens[None, None] >= 0, soft_cap(logits, cap), -jnp.inf))
        return jnp.stack(by_level, axis=2)


def _as_array(values: ArrayLike) -> jax.Array | np.ndarray:
    return values if isinstance(values, jax.Array) else np.asarray(values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(method: Callable[..., Any], passes: Passes, *arguments: Any) -> Any:
    """A search calls `step` in several places, and this traces it only once for each shape."""
    return _with_auto_axes(functools.partial(method, passes), *arguments)


def _with_auto_axes(function: Callable[..., Any], by_request: jax.Array, *others: Any) -> Any:
    """Calls `function` with its sharding left to the compiler, which a mesh with Explicit axes must be told to do.

    The results' requests are split like those of `by_request`, and their keys and values by group if they can be.
    """
    arguments = (by_request, *others)
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(arguments))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    requests = jax.typeof(by_request).sharding.spec[0]
    may_split_groups = MODEL_AXIS in mesh.explicit_axes and MODEL_AXIS not in jax.tree.leaves(requests)

    def spec(result: jax.ShapeDtypeStruct) -> PartitionSpec:
        if result.ndim < 5:  # only keys and values, [N, B, G, ...], have so many axes
            return PartitionSpec(requests)
        divides = may_split_groups and result.shape[2] % mesh.shape[MODEL_AXIS] == 0
        return PartitionSpec(None, requests, MODEL_AXIS if divides else None)

    def with_results(specs: Any) -> Callable[..., Any]:
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)

    with jax.sharding.use_abstract_mesh(mesh):
        shapes = jax.eval_shape(with_results(PartitionSpec()), *arguments)
        return with_results(jax.tree.map(spec, shapes))(*arguments)
