"""The whole beam search, as one compiled program."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import per_level
from static_dist._constraint import Constraint, Phase, Position, check_constraint
from static_dist._search import _beams
from static_dist._search._beams import Beams, Rule, SearchResult
from static_dist._search._reorder import Reorder, add_beam_axis, reorder_default
from static_dist._search._select import Normalize

StepFunction = Callable[
    [chex.ArrayTree, chex.ArrayTree, jax.Array, Position], tuple[jax.Array, chex.ArrayTree]
]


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
    length_penalty: float = 0,
    reorder: Reorder | None = None,
    stop_early: bool = False,
) -> SearchResult:
    """Exact beam search over the IDs that `constraint` allows. Ties go to the smaller ID.

    Args:
      step: the model, `step(params, cache, tokens, position) -> (logits, cache)`. `tokens` is int32 [batch,
        beams], and `logits` [batch, beams, model vocabulary] is for the ID's token number `position`, an int or
        a traced scalar. It runs in a loop, so the cache must keep its shapes and types.
      params: passed to `step` as it is: weights, and whatever a request's beams share.
      cache: a pytree of [batch, ...] leaves, which `step` sees as [batch, beams, ...].
      constraint: from `sharding.place`, `static_dist.grammar` or `reason_first`.
      first_logits: [batch, model vocabulary], from the prompt.
      beam_size: one width, or one for each level.
      offsets: where code 0 lies in the model's vocabulary: one offset, or one for each level.
      normalize: what log-probabilities are taken over: the model's whole "vocab", the "level"'s codes, or
        the "allowed" tokens.
      length_penalty: where lengths vary, beams are ranked by, and scored with, their log-probability over
        (length + 1) ** length_penalty.
      reorder: `reorder(cache, parents) -> cache`, for a cache of any other layout; see `make_reorder`. It
        runs before each `step`, and may be skipped when no beam has moved.
      stop_early: stops calling the model once every beam has only one ID left to become. The IDs are the same,
        given finite logits, but a request's scores cover only the steps before its own beams came to that.
    """
    length = check_constraint(constraint).length
    offsets = per_level("offsets", offsets, length, 0)
    widths = per_level("beam_size", beam_size, length, 1, _beams.MAX_BEAM_SIZE)
    scoring = _beams.check_normalize(normalize), _beams.check_length_penalty(length_penalty, constraint)
    rules = tuple(Rule(width, offsets, *scoring) for width in widths)
    return run(step, params, cache, constraint, first_logits, rules, reorder, stop_early=bool(stop_early))


def run(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    rules: tuple[Rule, ...],
    reorder: Reorder | None,
    *,
    stop_early: bool = False,
    key: Any = None,
) -> Any:
    """A search with one of `rules` for each level."""
    batch = np.shape(first_logits)[:1] or (1,)
    _beams.check_logits("first_logits", first_logits, batch, constraint, rules[0].offsets, range(1))
    # Only arrays are traced, so that settings kept among the params reach `step` as they were.
    leaves, structure = jax.tree.flatten(params)
    arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
    others = tuple(
        _Static(leaf) if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
    )
    model = _Model(_Static(step), _Static(reorder), structure, others)
    return _search(model, rules, stop_early, arrays, cache, constraint, first_logits, key)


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


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _search(
    model: _Model,
    rules: tuple[Rule, ...],
    stop_early: bool,
    arrays: list[Any],
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    key: Any,
) -> SearchResult:
    """A few levels unrolled, and then a loop for each of the constraint's phases."""
    params, reorder, length = model.params(arrays), model.reorder.value, constraint.length
    if reorder is None:
        reorder, cache = reorder_default, add_beam_axis(cache, len(first_logits))

    def grow(
        view: Constraint, levels: range, rule: Rule, position: Position, beams: Beams, cache: Any
    ) -> Any:
        output = model.step.value(params, cache, beams.tokens, levels.start if len(levels) == 1 else position)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ValueError(f"step must return the pair (logits, cache), not {type(output).__name__}")
        (logits, cache), shape = output, beams.scores.shape
        _beams.check_logits("step's logits", logits, shape, constraint, rule.offsets, levels)
        if reorder is reorder_default:
            _check_default_cache(cache, shape)
        beams = _beams.extend(view, beams, logits, position, levels, rule)
        if levels.start < length - 1 and not rule.keeps_order(view, levels, shape[1]):
            cache = reorder(cache, beams.parents)
        return position + 1, beams, cache

    def loop(phase: Phase, carry: Any) -> Any:
        view, levels, done = phase.view, phase.levels, phase.done

        def unfinished(carry: Any) -> jax.Array:
            within = carry[0] < levels.stop
            return within & ~done(carry[1]._state) if done else within

        def body(carry: Any) -> Any:
            grown = grow(view, levels, dataclasses.replace(rules[-1], freeze=stop_early), *carry)
            _check_steady(carry[2], grown[2])
            return grown

        return lax.while_loop(unfinished, body, carry)

    beams = rules[0].start(constraint, len(first_logits), key)
    beams = _beams.extend(constraint, beams, first_logits[:, None], 0, range(1), rules[0])
    # These parents may be constants, and XLA would take seconds to fold a gather from a cache of zeros.
    cache = reorder(cache, lax.optimization_barrier(beams.parents))
    # One step before the loops lets the cache take the types and sharding that `step` gives it.
    rolled = min(length, max(_settled(rules), 1 if stop_early else 2))
    for level in range(1, rolled):
        _, beams, cache = grow(constraint, range(level, level + 1), rules[level], level, beams, cache)
    carry, rest = (jnp.int32(rolled), beams, cache), range(rolled, length)
    for phase in constraint._phases(rest, stop_early) if rest else ():
        carry = loop(phase, carry)
    position, beams, _ = carry
    if stop_early and rest:
        beams = _beams.spell_out(constraint, beams, position, rest)
    return dataclasses.replace(rules[-1].finish(constraint, beams), model_calls=position - 1)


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


def _check_steady(before: Any, after: Any) -> None:
    was, now = (jax.tree.map(np.shape, tree) for tree in (before, after))
    if was != now:
        raise ValueError(
            f"step must return its cache in the shapes that it got, {was!s:.200}, not {now!s:.200}; "
            "allocate the cache for the whole ID"
        )
