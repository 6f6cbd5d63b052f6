"""Puts values that lie by rank, one for each of a row's edges, in the columns of the edges' tokens."""

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import U32, WORD_BITS, bits_before_words, unpack_bits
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
    inputs = values, masks, bits_before_words(masks).astype(U32)

    def behind_a_branch() -> jax.Array:
        """Only a branch or a loop stops XLA's CPU back end from fusing this with its neighbours, which is slower."""
        shape = (*masks.shape, WORD_BITS)
        return lax.cond(masks.any(), _spread, lambda *_: jnp.zeros(shape, jnp.float32), *inputs)

    spread = lax.platform_dependent(cpu=behind_a_branch, default=lambda: _spread(*inputs))
    return einops.rearrange(jnp.where(unpack_bits(masks), spread, -jnp.inf), "n w bit -> n (w bit)")


def _spread(values: jax.Array, masks: jax.Array, word_starts: jax.Array) -> jax.Array:
    """float32 [N, W, 32], with anything at the clear bits."""
    row_starts = values.shape[1] * lax.broadcasted_iota(U32, masks.shape, 0)
    lower_bits = (U32(1) << jnp.arange(WORD_BITS, dtype=U32)) - 1
    in_word = lax.population_count(masks[..., None] & lower_bits[None, None])
    places = (row_starts + word_starts)[..., None] + in_word
    # NumPy's indexing would make the places signed, and the CPU then takes half as long again.
    one_entry = lax.GatherDimensionNumbers(offset_dims=(), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(
        values.ravel(), places[..., None], one_entry, slice_sizes=(1,), mode="promise_in_bounds"
    )
