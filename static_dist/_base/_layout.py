"""Where the work runs. This is the one-device layout; `static_dist.sharding` overrides it for a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import lax

# read(segment, kernel, *queries) is kernel(segment, *queries), summed over the segment's shards.
Read = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Layout:
    def over_beams(self, function: Callable[..., Any], segments: tuple[Any, ...], *arrays: Any) -> Any:
        """Runs `function(read, segments, *arrays)` with [B, K, ...] arrays and results flattened to [N, ...]."""
        return flatten_beams(
            function, lambda segment, kernel, *queries: kernel(segment, *queries), segments, *arrays
        )

    def splits_like(self, other: "Layout") -> bool:
        """Whether both put each request and beam on the same devices."""
        return self == other

    def best(self, scores: jax.Array, count: int) -> jax.Array:
        """int32 [B, count]: the flat places of the best of `scores` [B, K, C], ascending; ties to the first."""
        return jnp.sort(lax.top_k(einops.rearrange(scores, "b k c -> b (k c)"), count)[1])

    def partition(self, function: Callable[..., Any], batch: int, beams: int) -> Callable[..., Any]:
        """`function`, whose results are [batch, beams, ...], with its inner sharding left to the compiler."""
        return function


def flatten_beams(function: Callable[..., Any], read: Read, segments: Any, *arrays: Any) -> Any:
    results = function(
        read, segments, *jax.tree.map(lambda x: einops.rearrange(x, "b k ... -> (b k) ..."), arrays)
    )
    return jax.tree.map(lambda x: einops.rearrange(x, "(b k) ... -> b k ...", b=arrays[0].shape[0]), results)
