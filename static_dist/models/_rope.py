"""Rotary positions (RoPE), and the scalings that stretch them over longer texts."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from static_dist.models._config import Config

# "dynamic" and "longrope" are left out: their rates depend on the longest text in the batch.
_TYPES = ("default", "linear", "llama3", "yarn")


@dataclasses.dataclass(frozen=True)
class Rope:
    rates: tuple[float, ...]  # radians a token, for each pair of a head's dimensions
    magnitude: float = 1.0

    def turns(self, places: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The cosines and sines [B, T, D / 2] for int32 `places` [B, T]."""
        angles = places[..., None].astype(jnp.float32) * np.array(self.rates, np.float32)[None, None]
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def rotate(heads: jax.Array, turns: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Turns [B, K, T, heads, D]. Dimension i is paired with i + D / 2."""
    cos, sin = (part[:, None, :, None] for part in turns)
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def read_rope(config: Config, head_size: int, *, max_positions: int) -> Rope:
    """transformers 4 writes `rope_theta` beside `rope_scaling`, and 5 writes both into `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(key, {})
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise config.unsupported(key, "they have one setting for all layers")
    inherited = {
        "rope_type": given.get("type"),
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    }
    rope = Config(config.path, inherited | given)
    kind = rope.choice("rope_type", _TYPES, "default")
    if rope.number("partial_rotary_factor", 1) != 1:
        raise rope.unsupported("partial_rotary_factor")
    theta = rope.number("rope_theta", 10_000)
    rates = theta ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "default":
        return Rope(tuple(rates.tolist()))

    trained_key = "original_max_position_embeddings"
    trained = config.integer(trained_key, rope.get(trained_key, max_positions))
    factor = rope.number("factor", max_positions / trained if kind == "yarn" else None)
    # Each scaling slows some share of each rate by `factor`: all of it for pairs that turn slowly.
    magnitude = 1.0
    if kind == "linear":
        slowed = np.ones_like(rates)
    elif kind == "llama3":
        rotations = trained * rates / (2 * math.pi)
        slowed = np.interp(
            rotations, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [1, 0]
        )
    else:
        slowed = _yarn_shares(rope, head_size, theta=theta, trained=trained)
        magnitude = rope.number("attention_factor", _yarn_magnitude(rope, factor))
    return Rope(tuple((rates * (1 - slowed + slowed / factor)).tolist()), magnitude)


def _yarn_shares(rope: Config, head_size: int, *, theta: float, trained: int) -> np.ndarray:
    def pair_with(rotations: float) -> float:
        """The pair that makes so many rotations over the length that the model was trained on."""
        return head_size / 2 * math.log(trained / (2 * math.pi * rotations), theta)

    first = pair_with(rope.get("beta_fast") or 32)
    last = pair_with(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / (last - first or 0.001), 0, 1)


def _yarn_magnitude(rope: Config, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope.number("mscale")) / (1 + growth * rope.number("mscale_all_dim"))
    return 1 + growth
