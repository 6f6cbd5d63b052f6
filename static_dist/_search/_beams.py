"""Beam search as pure steps, for callers who own their loop: start, extend and finish."""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import check_integer, per_level, static
from static_dist._constraint import Candidates, Constraint, Options, Position, check_constraint, written
from static_dist._search._select import Normalize, Scorer, Step, select, take_beams

MAX_BEAM_SIZE = 2**16
MAX_LENGTH_PENALTY = 8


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
    _draws: Any = None  # what sampling keeps for each beam
    _length_penalty: float = static(default=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The IDs found, best first."""

    tokens: jax.Array  # int32 [B, K, L]: the catalog's codes, without offsets; -1 where not valid
    lengths: jax.Array  # int32 [B, K]: the tokens before the end token, which also pads; 0 where not valid
    scores: jax.Array  # float32 [B, K]; -inf where not valid
    valid: jax.Array  # bool [B, K]; False for slots beyond the IDs that could be reached
    saw_nan: jax.Array  # bool [B]: the model gave NaN or +inf for some beam, which was dropped
    model_calls: jax.Array  # int32 []: how often `step` ran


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
    length_penalty: float = 0,
) -> Beams:
    """Adds token number `position` to the beams, and keeps the best `beam_size` of each request.

    `logits` is [batch, beams, model vocabulary], or [batch, model vocabulary] for one beam a request.
    The other options are as in `beam_search`.
    """
    if np.ndim(logits) == 2 and beams.scores.shape[1] == 1:
        logits = logits[:, None]
    offsets = per_level("offsets", offsets, check_constraint(constraint).length, 0)
    levels = constraint._levels(position)
    check_logits("logits", logits, beams.scores.shape, constraint, offsets, levels)
    width = check_integer("beam_size", beam_size, 1, MAX_BEAM_SIZE)
    rule = Rule(width, offsets, check_normalize(normalize), check_length_penalty(length_penalty, constraint))
    return extend(constraint, beams, logits, position, levels, rule)


def finish_beams(constraint: Constraint, beams: Beams) -> SearchResult:
    """The result, once the beams have all their tokens."""
    return _finish(check_constraint(constraint), beams)


@dataclasses.dataclass(frozen=True)
class Choice:
    """The continuations that a step keeps. Every array is [B, K]."""

    parents: jax.Array | None  # None if each beam stays in its slot
    codes: jax.Array
    scores: jax.Array
    draws: Any = None


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a step chooses, with its checked options. This one keeps the best; sampling overrides it."""

    width: int
    offsets: tuple[int, ...]
    normalize: Normalize
    length_penalty: float = 0.0
    freeze: bool = False  # a request whose beams each have one ID left keeps its scores

    def step(self, logits: jax.Array, position: Position, levels: range, vocab_size: int) -> Step:
        offsets = tuple(sorted({self.offsets[level] for level in levels}))
        offset = offsets[0] if len(offsets) == 1 else jnp.asarray(self.offsets, jnp.int32)[position]
        return Step(logits, offset, offsets, vocab_size)

    def keeps_order(self, constraint: Constraint, levels: range, width: int) -> bool:
        """Whether each of `width` beams is sure to stay in its slot."""
        return width == self.width and not constraint._branches(levels)

    def choose(
        self,
        constraint: Constraint,
        beams: Beams,
        step: Step,
        options: Options,
        scorer: Scorer,
        position: Position,
        levels: range,
    ) -> Choice:
        if self.keeps_order(constraint, levels, beams.scores.shape[1]):
            assert isinstance(options, Candidates)
            return Choice(None, options.tokens[..., 0], scorer(step.listed(options))[..., 0])
        if not self.length_penalty:
            return Choice(*select(step, options, scorer, self.width, constraint._layout))
        # Beams that go on share one length, so only finished ones need scaling to be compared with them.
        finished = constraint._finished(beams._state)
        growth = jnp.float32(position + 1) / (lengths(constraint, beams._codes) + 1).astype(jnp.float32)
        scaled = jnp.where(finished, beams.scores * growth**self.length_penalty, beams.scores)
        scorer = dataclasses.replace(scorer, base=scaled[..., None])
        parents, codes, scores = select(step, options, scorer, self.width, constraint._layout)
        kept = take_beams(finished, parents) & (scores > -jnp.inf)
        return Choice(parents, codes, jnp.where(kept, take_beams(beams.scores, parents), scores))

    def start(self, constraint: Constraint, batch: int, key: Any) -> Beams:
        return start_beams(constraint, batch)

    def finish(self, constraint: Constraint, beams: Beams) -> SearchResult:
        return finish_beams(constraint, beams)


@functools.partial(jax.jit, static_argnames=("levels", "rule"))
def extend(
    constraint: Constraint, beams: Beams, logits: jax.Array, position: Position, levels: range, rule: Rule
) -> Beams:
    step = functools.partial(_extend, levels=levels, rule=rule)
    return constraint._layout.partition(step, len(logits), rule.width)(constraint, beams, logits, position)


def _extend(
    constraint: Constraint, beams: Beams, logits: jax.Array, position: Position, *, levels: range, rule: Rule
) -> Beams:
    step = rule.step(logits, position, levels, constraint.vocab_size)
    if constraint.end_token is not None:  # for a finished beam the end token is certain, so its score stays
        ends = lax.broadcasted_iota(jnp.int32, logits.shape, 2) == constraint.end_token + step.offset
        certain = jnp.where(ends, 0, -jnp.inf).astype(logits.dtype)
        logits = jnp.where(constraint._finished(beams._state)[..., None], certain, logits)
    if rule.freeze:
        frozen = constraint._lone(beams._state).all(1)[:, None, None]
        logits = jnp.where(frozen, 0, logits)
    step, options = dataclasses.replace(step, logits=logits), constraint._options(beams._state, levels)
    scorer = step.scorer(options, beams.scores, rule.normalize)
    if rule.freeze:
        scorer = dataclasses.replace(scorer, log_total=jnp.where(frozen, 0, scorer.log_total))
    choice = rule.choose(constraint, beams, step, options, scorer, position, levels)
    history, state, parents, live = beams._codes, beams._state, choice.parents, choice.scores > -jnp.inf
    if parents is None:
        parents = lax.broadcasted_iota(jnp.int32, live.shape, 1)
    else:
        history, state, options = jax.tree.map(lambda x: take_beams(x, parents), (history, state, options))
    codes = jnp.where(live, choice.codes, 0)  # the model is fed a real token, even for an empty slot
    return Beams(
        tokens=codes + step.offset,
        parents=parents,
        scores=choice.scores,
        _codes=written(history, codes, position),
        _state=jnp.where(live[..., None], constraint._take(state, codes, options, levels), 0),
        _saw_nan=jnp.broadcast_to((beams._saw_nan | scorer.saw_nan()).any(1, keepdims=True), live.shape),
        _draws=choice.draws,
        _length_penalty=rule.length_penalty,
    )


def spell_out(constraint: Constraint, beams: Beams, position: jax.Array, levels: range) -> Beams:
    """Completes beams that each have one ID left, from `position` on, with no model."""
    complete = functools.partial(type(constraint)._spell_out, levels=levels)
    spelled = constraint._layout.partition(complete, *beams.scores.shape)
    codes, state = spelled(constraint, beams._codes, beams._state, position)
    return dataclasses.replace(beams, _codes=codes, _state=state)


def lengths(constraint: Constraint, codes: jax.Array) -> jax.Array:
    taken = codes >= 0 if constraint.end_token is None else (codes >= 0) & (codes != constraint.end_token)
    return taken.sum(-1, dtype=jnp.int32)


@jax.jit
def _start(constraint: Constraint, state: jax.Array) -> Beams:
    def empty(state: jax.Array) -> Beams:
        zeros = jnp.zeros(state.shape[:2], jnp.int32)
        codes = jnp.full((*zeros.shape, constraint.length), -1, jnp.int32)
        return Beams(zeros, zeros, zeros.astype(jnp.float32), codes, state, zeros.astype(bool))

    return constraint._layout.partition(empty, *state.shape[:2])(state)


def whole(constraint: Constraint, beams: Beams) -> dict[str, jax.Array]:
    """A result's fields [B, K, ...], in the beams' order."""
    codes, scores, end_token = beams._codes, beams.scores, constraint.end_token
    counts = lengths(constraint, codes)
    valid = (scores > -jnp.inf) & (
        codes[..., -1] >= 0 if end_token is None else constraint._finished(beams._state)
    )
    if beams._length_penalty:
        scores /= (counts + 1).astype(jnp.float32) ** beams._length_penalty
    if end_token is not None:
        codes = jnp.where(codes < 0, end_token, codes)
    return {
        "tokens": jnp.where(valid[..., None], codes, -1),
        "lengths": jnp.where(valid, counts, 0),
        "scores": jnp.where(valid, scores, -jnp.inf),
        "valid": valid,
    }


@jax.jit
def _finish(constraint: Constraint, beams: Beams) -> SearchResult:
    def ranked(constraint: Constraint, beams: Beams) -> dict[str, jax.Array]:
        fields = whole(constraint, beams)
        order = jnp.argsort(fields["scores"], axis=1, stable=True, descending=True)
        return {name: take_beams(field, order) for name, field in fields.items()}

    fields = constraint._layout.partition(ranked, len(beams.scores), 1)(constraint, beams)
    return SearchResult(**fields, saw_nan=beams._saw_nan.any(1), model_calls=jnp.int32(constraint.length - 1))


def check_length_penalty(penalty: Any, constraint: Constraint) -> float:
    if not isinstance(penalty, numbers.Real) or not abs(float(penalty)) <= MAX_LENGTH_PENALTY:
        raise ValueError(
            f"length_penalty must be a number from -{MAX_LENGTH_PENALTY} to {MAX_LENGTH_PENALTY}, not {penalty!r}"
        )
    if penalty and constraint.end_token is None:
        raise ValueError("length_penalty is for sequences of varying length, and these all have one")
    return float(penalty)


def check_normalize(normalize: Any) -> Normalize:
    if normalize not in get_args(Normalize):
        raise ValueError(f"normalize must be one of {', '.join(get_args(Normalize))}, not {normalize!r}")
    return normalize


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
