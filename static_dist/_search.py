"""The whole beam search, as one compiled program."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import numpy as np
from jax import lax

from static_dist import _beams
from static_dist._beams import Beams, Rule, SearchResult
from static_dist._constraint import Constraint, Position
from static_dist._reorder import Reorder, add_beam_axis, reorder_default
from static_dist._select import Normalize

StepFunction = Callable[
    [chex.ArrayTree, chex.ArrayTree, jax.Array, Position], tuple[jax.Array, chex.ArrayTree]
]

_MAX_UNROLLED = 12
_UNROLLED_BEFORE_LOOP = 4


def beam_search(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    *,
    beam_size: int | Sequence[int],
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    reorder: Reorder | None = None,
) -> SearchResult:
    """Exact beam search over the IDs that `constraint` allows. Ties go to the smaller ID.

    Args:
      step: the model, `step(params, cache, tokens, position) -> (logits, cache)`. `tokens` is int32 [batch,
        beams], and `logits` [batch, beams, model vocabulary] is for the ID's token number `position`.
      params: passed to `step` as it is: weights, and whatever a request's beams share.
      cache: a pytree of [batch, ...] leaves, which `step` sees as [batch, beams, ...].
      constraint: from `sharding.place`.
      first_logits: [batch, model vocabulary], from the prompt.
      beam_size: one width, or one for each level.
      offsets: where code 0 lies in the model's vocabulary: one offset, or one for each level.
      normalize: what log-probabilities are taken over: the model's whole "vocab", the "level"'s codes, or
        the "allowed" tokens.
      reorder: `reorder(cache, parents) -> cache`, for a cache of any other layout; see `make_reorder`. It
        runs before each `step`, and may be skipped when no beam has moved.
    """
    length = _beams.check_constraint(constraint).length
    offsets = _beams.per_level("offsets", offsets, length, 0)
    widths = _beams.per_level("beam_size", beam_size, length, 1, _beams.MAX_BEAM_SIZE)
    rules = tuple(Rule(width, offsets, _beams.check_normalize(normalize)) for width in widths)
    batch = np.shape(first_logits)[:1] or (1,)
    _beams.check_logits("first_logits", first_logits, batch, constraint, offsets, range(1))
    # Only arrays are traced, so that settings kept among the params reach `step` as they were.
    leaves, structure = jax.tree.flatten(params)
    arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    others = tuple(
        _Static(leaf) if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
    )
    model = _Model(_Static(step), _Static(reorder), structure, others)
    return _search(model, rules, arrays, cache, constraint, first_logits)


class _Static:
    """Any value as a key of the compilation cache: by equality if it can be hashed, or else by identity."""

    def __init__(self, value: Any):
        self.value = value
        try:
            self._key = type(value), hash(value), value
        except TypeError:
            self._key = type(value), id(value), None

    def __hash__(self) -> int:
        return self._key[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


@dataclasses.dataclass(frozen=True)
class _Model:
    step: _Static
    reorder: _Static
    structure: Any
    others: tuple[_Static | None, ...]

    def params(self, arrays: list[Any]) -> Any:
        return self.structure.unflatten(o.value if o else a for a, o in zip(arrays, self.others, strict=True))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _search(
    model: _Model,
    rules: tuple[Rule, ...],
    arrays: list[Any],
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
) -> SearchResult:
    params, reorder, length = model.params(arrays), model.reorder.value, constraint.length
    if reorder is None:
        reorder, cache = reorder_default, add_beam_axis(cache, len(first_logits))

    def grow(beams: Beams, cache: Any, position: Position, levels: range) -> tuple[Beams, Any]:
        rule, width = rules[levels.start], beams.scores.shape[1]
        output = model.step.value(params, cache, beams.tokens, position)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError(f"step must return the pair (logits, cache), not {type(output).__name__}")
        logits, cache = output
        _beams.check_logits("step's logits", logits, beams.scores.shape, constraint, rule.offsets, levels)
        if reorder is reorder_default:
            _check_default_cache(cache, beams.scores.shape)
        beams = _beams.extend(constraint, beams, logits, position, levels, rule)
        if levels.start < length - 1 and not _beams.keeps_order(constraint, levels, width, rule.width):
            cache = reorder(cache, beams.parents)
        return beams, cache

    beams = _beams.start_beams(constraint, len(first_logits))
    beams = _beams.extend(constraint, beams, first_logits[:, None], 0, range(1), rules[0])
    cache = reorder(cache, beams.parents)
    rolled = _first_rolled(rules)
    for position in range(1, rolled):
        beams, cache = grow(beams, cache, position, range(position, position + 1))
    if rolled < length:
        levels = range(rolled, length)
        beams, _ = lax.fori_loop(rolled, length, lambda i, carry: grow(*carry, i, levels), (beams, cache))
    return _beams.finish_beams(constraint, beams)


def _first_rolled(rules: tuple[Rule, ...]) -> int:
    """Long IDs share one loop body from the level where the width has settled, to keep the program small."""
    if len(rules) <= _MAX_UNROLLED:
        return len(rules)
    return max(_UNROLLED_BEFORE_LOOP, _settled(rules))


def _settled(rules: tuple[Rule, ...]) -> int:
    """The first level from which beams come in and go out at the final width."""
    return max((level + 2 for level, rule in enumerate(rules) if rule.width != rules[-1].width), default=1)


def _check_default_cache(cache: Any, shape: tuple[int, ...]) -> None:
    try:
        chex.assert_tree_shape_prefix(cache, shape)
    except AssertionError:
        shapes = jax.tree.map(np.shape, cache)
        raise ValueError(
            f"step's cache must have leaves [batch={shape[0]}, beams={shape[1]}, ...], not {shapes!s:.200}; "
            "for another layout pass reorder=make_reorder(...)"
        ) from None
