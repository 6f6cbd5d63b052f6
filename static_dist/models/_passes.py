"""A family's two passes as the functions that a search calls, with the output layer on top."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from static_dist._constraint import Position
from static_dist.models._attention import Cache, Context
from static_dist.models._layers import Params, project
from static_dist.models._llama import Llama
from static_dist.models._t5 import T5

Family = Llama | T5
Shared = tuple[Params, Context]  # what the search hands to each step unchanged


@dataclasses.dataclass(frozen=True, eq=False)
class Codes:
    """The model's token for each code of each level: from `table` if there is one, and else from `offsets`."""

    count: int
    offsets: tuple[int, ...]
    table: np.ndarray | None  # int32 [length, count]; -1 for a code without a token

    def tokens(self, level: Position, codes: jax.Array) -> jax.Array:
        if self.table is None:
            return jnp.asarray(self.offsets, jnp.int32)[level] + codes
        return jnp.take(jnp.asarray(self.table)[level], codes, mode="clip")


@dataclasses.dataclass(frozen=True)
class Passes:
    """With `codes`, the steps read codes and give logits for codes, so the search needs no token map."""

    family: Family
    mesh: Mesh | None
    length: int  # of an output
    codes: Codes | None = None

    @functools.partial(jax.jit, static_argnums=0)
    def _read_prompts(
        self, params: Params, prompts: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, Context]:
        hidden, context = self.family.prefill(params, prompts, lengths.astype(jnp.int32))
        return self._logits(params, hidden, 0)[:, 0, 0], context

    def prefill(
        self, params: Params, prompts: jax.Array, lengths: jax.Array
    ) -> tuple[jax.Array, Shared, Cache]:
        if np.ndim(prompts) != 2 or not np.size(prompts) or np.shape(lengths) != np.shape(prompts)[:1]:
            raise ValueError(
                "prompts must have the shape [batch, width] and lengths [batch], "
                f"not {list(np.shape(prompts))} and {list(np.shape(lengths))}"
            )
        logits, context = self._read_prompts(params, jnp.asarray(prompts), jnp.asarray(lengths))
        # An output's last token is never fed to the model.
        return logits, (params, context), Cache.empty(context.prefix, max(1, self.length - 1))

    def step(
        self, shared: Shared, cache: Cache, tokens: jax.Array, position: Position
    ) -> tuple[jax.Array, Cache]:
        logits, cache = self.step_many(shared, cache, tokens[..., None], position)
        return logits[:, :, 0], cache

    def step_many(
        self, shared: Shared, cache: Cache, tokens: jax.Array, position: Position
    ) -> tuple[jax.Array, Cache]:
        if tokens.shape[:2] != cache.ancestors.shape[:2]:
            raise ValueError("the cache has not followed the beams; give the search reorder=model.reorder")
        return self._step_many(shared, cache, tokens, jnp.asarray(position, jnp.int32))

    @functools.partial(jax.jit, static_argnums=0)  # so that steps of one shape are traced once
    def _step_many(
        self, shared: Shared, cache: Cache, tokens: jax.Array, position: jax.Array
    ) -> tuple[jax.Array, Cache]:
        params, context = shared
        step = position - 1
        count = tokens.shape[2]
        if self.codes:
            tokens = jnp.stack([self.codes.tokens(step + t, tokens[..., t]) for t in range(count)], axis=2)
        hidden, cache = self.family.extend(params, context, cache.claim(step, count), tokens, step)
        return self._logits(params, hidden, position), cache

    def reorder(self, cache: Cache, parents: jax.Array) -> Cache:
        return cache.follow(parents)

    def teacher_forced(
        self, params: Params, prompts: jax.Array, lengths: jax.Array, outputs: jax.Array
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

    def _logits(self, params: Params, hidden: jax.Array, position: Position) -> jax.Array:
        """float32 [B, K, T, columns] for the output's tokens from number `position` on."""
        matrix = params["unembedding" if "unembedding" in params else "embedding"]
        if not self.codes:
            return project(hidden, matrix)[..., : self.family.vocab_size]  # less the rows that pad a split
        by_level = []
        for t in range(hidden.shape[2]):
            tokens = self.codes.tokens(position + t, jnp.arange(self.codes.count, dtype=jnp.int32))
            logits = project(hidden[:, :, t], jnp.take(matrix, tokens, axis=0, mode="clip"))
            by_level.append(jnp.where(tokens[None, None] >= 0, logits, -jnp.inf))
        return jnp.stack(by_level, axis=2)
