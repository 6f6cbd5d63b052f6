"""Puts values that lie by rank, one for each of a row's edges, in the columns of the edges' tokens."""

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import U32, WORD_BITS, unpack_bits
from static_dist._constraint import Candidates


def of_lists(values: jax.Array, lists: Candidates, columns: int) -> jax.Array:
    """float32 [N, columns]: `values` [N, C] at the live tokens of `lists`, and -inf at the others."""
    if values.shape[1] == 1:
        is_token = lists.live & (lists.tokens == jnp.arange(columns, dtype=jnp.int32)[None])
        return jnp.where(is_token, values, -jnp.inf)
    row_starts = columns * lax.broadcasted_iota(jnp.int32, values.shape, 0)
    places = jnp.where(lists.live, row_starts + lists.tokens, -1)
    empty = jnp.full(len(values) * columns, -jnp.inf, jnp.float32)
    return empty.at[places].set(values, mode="drop", wrap_negative_indices=False).reshape(-1, columns)


def of_masks(values: jax.Array, masks: jax.Array) -> jax.Array:
    """float32 [N, 32 W]: each row's n-th of `values` at the n-th set bit of `masks` [N, W], and -inf at the others."""
    counts = lax.population_count(masks).astype(jnp.int32)
    inputs = values, masks, counts.cumsum(1) - counts

    def behind_a_branch() -> jax.Array:
        """Only a branch or a loop stops XLA's CPU back end from working out the inputs again for every token."""
        return lax.cond(masks.any(), _spread, lambda values, *_: jnp.full_like(values, -jnp.inf), *inputs)

    return lax.platform_dependent(cpu=behind_a_branch, default=lambda: _spread(*inputs))


def _spread(values: jax.Array, masks: jax.Array, word_starts: jax.Array) -> jax.Array:
    row_starts = values.shape[1] * lax.broadcasted_iota(jnp.int32, masks.shape, 0)
    lower_bits = (U32(1) << jnp.arange(WORD_BITS, dtype=U32)) - 1
    in_word = lax.population_count(masks[..., None] & lower_bits[None, None]).astype(jnp.int32)
    places = (row_starts + word_starts)[..., None] + in_word
    spread = values.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return einops.rearrange(jnp.where(unpack_bits(masks), spread, -jnp.inf), "n w bit -> n (w bit)")
