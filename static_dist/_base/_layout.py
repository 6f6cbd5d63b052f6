"""Where the work runs. This is the one-device layout; `static_dist.sharding` overrides it for a mesh."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import lax

# read(segment, kernel, *queries) is kernel(segment, *queries), summed over the segment's shards.
Read = Callable[..., jax.Array]

_MOST_SORTED = 4096  # entries of a request that a GPU sorts at once


@dataclasses.dataclass(frozen=True)
class Layout:
    @property
    def on_gpu(self) -> bool:
        """It only chooses between programs that give the same results."""
        return jax.default_backend() == "gpu"

    def over_beams(self, function: Callable[..., Any], segments: tuple[Any, ...], *arrays: Any) -> Any:
        """Runs `function(read, segments, *arrays)` with [B, K, ...] arrays and results flattened to [N, ...]."""
        return flatten_beams(
            function, lambda segment, kernel, *queries: kernel(segment, *queries), segments, *arrays
        )

    def once_a_request(self, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
        """`function` of arrays [B, ...], with each request on one device. Zeros in the first must give zeros."""
        return function(*arrays)

    def splits_like(self, other: "Layout") -> bool:
        """Whether both put each request and beam on the same devices."""
        return self == other

    def best(self, scores: jax.Array, count: int) -> jax.Array:
        """int32 [B, count]: the flat places of the best of `scores` [B, K, C], ascending; ties to the first."""
        flat = einops.rearrange(scores, "b k c -> b (k c)")
        return _best_by_groups(flat, count) if self.on_gpu else _best_places(flat, count)

    def partition(self, function: Callable[..., Any], batch: int, beams: int) -> Callable[..., Any]:
        """`function`, whose results are [batch, beams, ...], with its inner sharding left to the compiler."""
        return function


def _best_places(scores: jax.Array, count: int) -> jax.Array:
    return jnp.sort(lax.top_k(scores, count)[1])


def _best_by_groups(scores: jax.Array, count: int) -> jax.Array:
    """`_best_places` of `scores` [B, n] by short sorts, since a GPU's top-k sorts all that it is given.

    The best `count` entries lie in the `count` groups that have the best maxima.
    """
    size = scores.shape[1]
    if size <= max(_MOST_SORTED, 2 * count):
        return _best_places(scores, count)
    group_size = max(2, min(math.isqrt(size // count), _MOST_SORTED // count))
    padded = jnp.pad(scores, ((0, 0), (0, -size % group_size)), constant_values=-jnp.inf)
    groups = einops.rearrange(padded, "b (group member) -> b group member", member=group_size)
    best_groups = _best_by_groups(groups.max(-1), count)
    members = jnp.take_along_axis(groups, best_groups[..., None], axis=1, mode="clip")
    group, member = jnp.divmod(_best_places(members.reshape(len(scores), -1), count), group_size)
    return group_size * jnp.take_along_axis(best_groups, group, axis=1, mode="clip") + member


def flatten_beams(function: Callable[..., Any], read: Read, segments: Any, *arrays: Any) -> Any:
    results = function(
        read, segments, *jax.tree.map(lambda x: einops.rearrange(x, "b k ... -> (b k) ..."), arrays)
    )
    return jax.tree.map(lambda x: einops.rearrange(x, "(b k) ... -> b k ...", b=arrays[0].shape[0]), results)
