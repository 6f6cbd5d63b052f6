"""Beam search as pure steps, for callers who own their loop: start, extend and finish."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist import _checks
from static_dist._constraint import Constraint, Position
from static_dist._device_trie import Candidates
from static_dist._select import Normalize, Step, select, take_beams

MAX_BEAM_SIZE = 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Beams:
    """A search in progress. Live beams stand in ID order, which is what settles ties."""

    tokens: jax.Array  # int32 [B, K]: each beam's last token in the model's vocabulary, to feed the model
    parents: jax.Array  # int32 [B, K]: the previous step's beam that each continues, to reorder the cache
    scores: jax.Array  # float32 [B, K]; -inf for an empty slot
    _codes: jax.Array  # int32 [B, K, L]
    _state: jax.Array
    _saw_nan: jax.Array  # bool [B, K], equal within a request


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The IDs found, best first."""

    tokens: jax.Array  # int32 [B, K, L]: the catalog's codes, without offsets; -1 where not valid
    scores: jax.Array  # float32 [B, K]; -inf where not valid
    valid: jax.Array  # bool [B, K]; False for slots beyond the IDs that could be reached
    saw_nan: jax.Array  # bool [B]: the model gave NaN or +inf for some beam, which was dropped
    model_calls: jax.Array  # int32 []: how often `step` ran; L - 1 without `stop_early`


def start_beams(constraint: Constraint, batch_size: int) -> Beams:
    """One empty beam for each request."""
    return _start(constraint, check_constraint(constraint).start(batch_size))


def extend_beams(
    constraint: Constraint,
    beams: Beams,
    logits: jax.Array,
    position: Position,
    *,
    beam_size: int,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
) -> Beams:
    """Adds token number `position` to the beams, and keeps the best `beam_size` of each request.

    `logits` is [batch, beams, model vocabulary], or [batch, model vocabulary] for one beam a request.
    `offsets` and `normalize` are as in `beam_search`.
    """
    if np.ndim(logits) == 2 and beams.scores.shape[1] == 1:
        logits = logits[:, None]
    offsets = per_level("offsets", offsets, check_constraint(constraint).length, 0)
    levels = constraint._levels(position)
    check_logits("logits", logits, beams.scores.shape, constraint, offsets, levels)
    rule = Rule(
        _checks.check_integer("beam_size", beam_size, 1, MAX_BEAM_SIZE), offsets, check_normalize(normalize)
    )
    return extend(constraint, beams, logits, position, levels, rule)


def finish_beams(constraint: Constraint, beams: Beams) -> SearchResult:
    """The result, once the beams have all their tokens."""
    return _finish(check_constraint(constraint), beams)


@dataclasses.dataclass(frozen=True)
class Rule:
    """The checked options of one step."""

    width: int
    offsets: tuple[int, ...]
    normalize: Normalize
    freeze: bool = False  # a request whose beams each have one ID left keeps its scores

    def step(self, logits: jax.Array, position: Position, levels: range, vocab_size: int) -> Step:
        offsets = tuple(sorted({self.offsets[level] for level in levels}))
        offset = offsets[0] if len(offsets) == 1 else jnp.asarray(self.offsets, jnp.int32)[position]
        return Step(logits, offset, offsets, vocab_size)


@functools.partial(jax.jit, static_argnames=("levels", "rule"))
def extend(
    constraint: Constraint, beams: Beams, logits: jax.Array, position: Position, levels: range, rule: Rule
) -> Beams:
    step = functools.partial(_extend, levels=levels, rule=rule)
    return constraint._layout.partition(step, len(logits), rule.width)(constraint, beams, logits, position)


def keeps_order(constraint: Constraint, levels: range, width: int, new_width: int) -> bool:
    """Whether no beam at these levels can have two continuations, so that each stays in its slot."""
    reach = constraint._reach_of(levels)
    return width == new_width and reach.list_width <= 1 and not reach.masks


def _extend(
    constraint: Constraint, beams: Beams, logits: jax.Array, position: Position, *, levels: range, rule: Rule
) -> Beams:
    if rule.freeze:
        frozen = constraint._lone(beams._state).all(1)[:, None, None]
        logits = jnp.where(frozen, 0, logits)
    step = rule.step(logits, position, levels, constraint.vocab_size)
    options = constraint._options(beams._state, levels)
    scorer = step.scorer(options, beams.scores, rule.normalize)
    if rule.freeze:
        scorer = dataclasses.replace(scorer, log_total=jnp.where(frozen, 0, scorer.log_total))
    history, state = beams._codes, beams._state
    if keeps_order(constraint, levels, beams.scores.shape[1], rule.width):
        assert isinstance(options, Candidates)
        codes, scores = options.tokens[..., 0], scorer(step.listed(options))[..., 0]
        parents = lax.broadcasted_iota(jnp.int32, scores.shape, 1)
    else:
        parents, codes, scores = select(step, options, scorer, rule.width, constraint._layout)
        history, state = take_beams(history, parents), take_beams(state, parents)
    live = scores > -jnp.inf
    codes = jnp.where(live, codes, 0)  # the model is fed a real token, even for an empty slot
    return Beams(
        tokens=codes + step.offset,
        parents=parents,
        scores=scores,
        _codes=_written(history, codes, position),
        _state=jnp.where(live[..., None], constraint._follow(state, codes, levels), 0),
        _saw_nan=jnp.broadcast_to((beams._saw_nan | scorer.saw_nan()).any(1, keepdims=True), scores.shape),
    )


def spell_out(constraint: Constraint, beams: Beams, position: jax.Array, levels: range) -> Beams:
    """Completes beams that each have one ID left, from `position` on, with no model."""

    def complete(
        constraint: Constraint, codes: jax.Array, state: jax.Array, position: jax.Array
    ) -> jax.Array:
        def step(view: Constraint, carry: Any) -> Any:
            position, codes, state = carry
            tokens = view._only_option(state, levels).tokens[..., 0]
            return position + 1, _written(codes, tokens, position), view._follow(state, tokens, levels)

        carry = lax.while_loop(
            lambda carry: ~constraint._past_rows(carry[2]).all(),
            functools.partial(step, constraint),
            (position, codes, state),
        )
        tails = functools.partial(step, constraint._without_rows())
        return lax.while_loop(lambda carry: carry[0] < constraint.length, tails, carry)[1]

    codes = constraint._layout.partition(complete, *beams.scores.shape)
    return dataclasses.replace(beams, _codes=codes(constraint, beams._codes, beams._state, position))


def _written(history: jax.Array, codes: jax.Array, position: Position) -> jax.Array:
    here = jnp.arange(history.shape[-1], dtype=jnp.int32) == position
    return jnp.where(here[None, None], codes[..., None], history)


@jax.jit
def _start(constraint: Constraint, state: jax.Array) -> Beams:
    def empty(state: jax.Array) -> Beams:
        zeros = jnp.zeros(state.shape[:2], jnp.int32)
        codes = jnp.full((*zeros.shape, constraint.length), -1, jnp.int32)
        return Beams(zeros, zeros, zeros.astype(jnp.float32), codes, state, zeros.astype(bool))

    return constraint._layout.partition(empty, *state.shape[:2])(state)


@jax.jit
def _finish(constraint: Constraint, beams: Beams) -> SearchResult:
    def ranked(beams: Beams) -> tuple[jax.Array, ...]:
        order = jnp.argsort(beams.scores, axis=1, stable=True, descending=True)
        scores, codes = take_beams(beams.scores, order), take_beams(beams._codes, order)
        valid = (scores > -jnp.inf) & (codes[..., -1] >= 0)
        return jnp.where(valid[..., None], codes, -1), jnp.where(valid, scores, -jnp.inf), valid

    tokens, scores, valid = constraint._layout.partition(ranked, len(beams.scores), 1)(beams)
    return SearchResult(tokens, scores, valid, beams._saw_nan.any(1), jnp.int32(constraint.length - 1))


def check_constraint(constraint: Any) -> Constraint:
    if not isinstance(constraint, Constraint):
        raise ValueError(
            f"constraint must come from sharding.place(index), not be {type(constraint).__name__}"
        )
    return constraint


def check_normalize(normalize: Any) -> Normalize:
    if normalize not in get_args(Normalize):
        raise ValueError(f"normalize must be one of {', '.join(get_args(Normalize))}, not {normalize!r}")
    return normalize


def per_level(name: str, value: Any, length: int, low: int, high: int | None = None) -> tuple[int, ...]:
    """One integer for each level, from one for all or a sequence."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be known when compiling: pass Python integers, not a traced value")
    values = np.asarray(value).tolist()
    values = values if isinstance(values, list) else [values] * length
    if len(values) != length:
        raise ValueError(
            f"{name} must be one integer, or one for each of the {length} levels, not {len(values)}"
        )
    return tuple(_checks.check_integer(name, each, low, high) for each in values)


def check_logits(
    name: str,
    logits: Any,
    lead: tuple[int, ...],
    constraint: Constraint,
    offsets: tuple[int, ...],
    levels: range,
) -> None:
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != len(lead) + 1 or shape[:-1] != lead or 0 in shape:
        axes = ", ".join(f"{axis}={size}" for axis, size in zip(("batch", "beams"), lead, strict=False))
        got = type(logits).__name__ if shape is None else list(shape)
        raise ValueError(f"{name} must have the shape [{axes}, model vocabulary], not {got}")
    if not jnp.issubdtype(logits.dtype, jnp.floating):
        raise ValueError(f"{name} must be floating point, not {logits.dtype}")
    offset = max(offsets[level] for level in levels)
    if shape[-1] < offset + constraint.vocab_size:
        raise ValueError(
            f"{name} have {shape[-1]} columns, too few for {constraint.vocab_size} codes at offset {offset}"
        )
