"""The two ways to say which tokens a beam allows: a short list, or a packed mask."""

import dataclasses

import jax
import jax.numpy as jnp

from static_dist._base import first_bits


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """Each beam's allowed tokens, ascending, as a short list."""

    tokens: jax.Array  # int32 [B, K, C]
    live: jax.Array  # bool [B, K, C]

    def including(self, one: "Candidates") -> "Candidates":
        """These, with the one token of each beam in `one` put in its place, unless it is there already."""
        columns = jnp.arange(self.tokens.shape[-1] + 1, dtype=jnp.int32)[None, None]
        place = jnp.where(self.live & (self.tokens < one.tokens), columns[..., 1:], 0).max(-1, keepdims=True)
        new = one.live & ~(self.live & (self.tokens == one.tokens)).any(-1, keepdims=True)

        def inserted(old: jax.Array, entry: jax.Array) -> jax.Array:
            before = jnp.concatenate([old, entry], -1)
            after = jnp.concatenate([entry, old], -1)
            return jnp.where(columns < place, before, jnp.where(columns == place, entry, after))

        return Candidates(inserted(self.tokens, one.tokens), inserted(self.live, new))


Options = Candidates | jax.Array  # the latter are masks, uint32 [B, K, W]


def first_option(masks: jax.Array, vocab_size: int) -> Candidates:
    """The lowest token that each of `masks` [..., W] allows, as a list of one."""
    allowed = first_bits(masks, vocab_size)
    return Candidates(allowed.argmax(-1, keepdims=True).astype(jnp.int32), allowed.any(-1, keepdims=True))
