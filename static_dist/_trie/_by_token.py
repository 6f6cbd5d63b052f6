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


def of_masks(
    values: jax.Array, masks: jax.Array, is_mask: jax.Array, others: jax.Array, *, are_few: bool
) -> jax.Array:
    """float32 [N, 32 W]: where `is_mask`, the n-th of `values` at the n-th set bit of `masks`; elsewhere `others`.

    `are_few` says that most rows are likely not to be masks.
    """
    counts = lax.population_count(masks).astype(jnp.int32)
    word_starts = counts.cumsum(1) - counts

    def all_at_once() -> jax.Array:
        return jnp.where(is_mask[:, None], _spread(values, masks, word_starts), others)

    def behind_a_branch() -> jax.Array:
        """Only a branch or a loop stops XLA's CPU back end from working out the inputs again for every token."""
        spread = lax.cond(is_mask.any(), _spread, lambda values, *_: values, values, masks, word_starts)
        return jnp.where(is_mask[:, None], spread, others)

    def row_by_row() -> jax.Array:
        ends = is_mask.cumsum(dtype=jnp.int32)

        def write(turn: jax.Array, result: jax.Array) -> jax.Array:
            row = (ends <= turn).sum(dtype=jnp.int32)
            own = (lax.dynamic_slice_in_dim(array, row, 1) for array in (values, masks, word_starts))
            return lax.dynamic_update_slice_in_dim(result, _spread(*own), row, 0)

        return lax.fori_loop(jnp.int32(0), ends[-1], write, others)

    return lax.platform_dependent(cpu=row_by_row if are_few else behind_a_branch, default=all_at_once)


def _spread(values: jax.Array, masks: jax.Array, word_starts: jax.Array) -> jax.Array:
    row_starts = values.shape[1] * lax.broadcasted_iota(jnp.int32, masks.shape, 0)
    lower_bits = (U32(1) << jnp.arange(WORD_BITS, dtype=U32)) - 1
    in_word = lax.population_count(masks[..., None] & lower_bits[None, None]).astype(jnp.int32)
    places = (row_starts + word_starts)[..., None] + in_word
    spread = values.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return einops.rearrange(jnp.where(unpack_bits(masks), spread, -jnp.inf), "n w bit -> n (w bit)")
