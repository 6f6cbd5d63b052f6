"""Checks what a caller's model returns, with errors that say what to change."""

import dataclasses
from typing import Any

import chex
import jax
import numpy as np

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint
from static_dist._search._beams import check_logits


class CodesOnly:
    """A base for the `params` of a step whose logits may be those of the codes alone."""


def check_has_vocab(params: Any, normalize: str) -> None:
    if normalize == "vocab" and isinstance(params, CodesOnly):
        raise ValueError(
            'the model was made for normalize="level" or "allowed", and gives no scores over the whole vocabulary; '
            "give the search the same normalize as checkpoint.model"
        )


def check_first_logits(
    first_logits: jax.Array, constraint: PackedConstraint, placing: TokenLayout
) -> int | None:
    """Returns the codes that need logits, if the model lacks some. A compiled program cannot ask that of the host."""
    batch = np.shape(first_logits)[:1] or (1,)
    check_logits("first_logits", first_logits, batch, constraint, placing, range(1))
    has_every_code = first_logits.shape[-1] >= placing.offsets[0] + constraint.vocab_size
    return None if has_every_code or placing.table is not None else constraint.needed_codes()


@dataclasses.dataclass(frozen=True)
class OutputChecks:
    constraint: PackedConstraint
    placing: TokenLayout
    needed_codes: int | None  # from `check_first_logits`
    has_default_cache: bool  # whether the caller gave no `reorder`

    def checked(self, name: str, output: object, tokens: jax.Array, levels: range) -> tuple[jax.Array, Any]:
        """The logits and cache that the function `name`, `step` or `step_many`, returned for `tokens`."""
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError(f"{name} must return the pair (logits, cache), not {type(output).__name__}")
        logits, cache = output
        check_logits(
            f"{name}'s logits", logits, tokens.shape, self.constraint, self.placing, levels, self.needed_codes
        )
        if self.has_default_cache:
            _check_default_cache(cache, tokens.shape[:2])
        return logits, cache


def _check_default_cache(cache: Any, shape: tuple[int, ...]) -> None:
    try:
        chex.assert_tree_shape_prefix(cache, shape)
    except AssertionError:
        shapes = jax.tree.map(np.shape, cache)
        raise ValueError(
            f"step's cache must have leaves [batch={shape[0]}, beams={shape[1]}, ...], not {shapes!s:.200}; "
            "for another layout pass reorder=make_reorder(...)"
        ) from None


def check_steady(before: Any, after: Any) -> None:
    """In a loop, the cache must keep its shapes."""
    was, now = (jax.tree.map(np.shape, tree) for tree in (before, after))
    if was != now:
        raise ValueError(
            f"step must return its cache in the shapes that it got, {was!s:.200}, not {now!s:.200}; "
            "allocate the cache for the whole ID"
        )
