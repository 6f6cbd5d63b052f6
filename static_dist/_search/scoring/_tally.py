"""Turns a model's logits for given IDs into their scores. These steps serve both JAX and PyTorch models.

B is the batch, N the IDs of a request, L the constraint's length, T the tokens of one call, and M the model's logits.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, static
from static_dist._constraint import PackedConstraint, Position
from static_dist._search._beams import check_length_penalty, check_normalize, with_every_code
from static_dist._search._logits import LevelLogits, Normalize, Scorer, masked
from static_dist._search._records import count_tokens
from static_dist._search.scoring._no_constraint import NoConstraint
from static_dist._search.scoring._walk import WalkedIds, walk_ids

_LARGEST_CODE = 2**31 - 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ScoreResult:
    """The scores of given IDs, in the order given.

    Attributes:
      scores: float32 [batch, ids]: what a search gives each ID, any boost included; -inf where not allowed.
      allowed: bool [batch, ids]: whether the constraint allows the ID for its request. Padding is not allowed.
      model_scores: float32 [batch, ids]: without the boost, and also for IDs that are not allowed. It is -inf for
        padding, for a code that has no token, and for a forbidden code under `normalize="allowed"`.
      token_log_probs: float32 [batch, ids, length]: each token's log-probability, the end token's too. They are
        always finite: 0 after the end token, and throughout an ID whose `model_scores` is -inf.
      saw_nan: bool [batch]: the model gave NaN or +inf for some ID, which then scores -inf.
      model_calls: int32 []: how often the model ran after the prompt.
      boosts: under a boost, float32 [batch, ids]: that of each ID's best item; 0 where not allowed. Otherwise None.
    """

    scores: jax.Array
    allowed: jax.Array
    model_scores: jax.Array
    token_log_probs: jax.Array
    saw_nan: jax.Array
    model_calls: jax.Array
    boosts: jax.Array | None = None
    # float32 [B, N, L]: what a search ranks the ID by at each level, to compare with `SearchResult.cutoffs`.
    prefix_scores: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tally:
    """What the model has said so far."""

    log_probs: jax.Array  # float32 [B, N, L]
    saw_nan: jax.Array  # bool [B, N]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scoring:
    """Given IDs and how to score them. Begin with `start`, `add` the logits of each position, and `finish`."""

    constraint: PackedConstraint
    placing: TokenLayout
    ids: WalkedIds
    normalize: Normalize = static()
    length_penalty: float = static()

    @classmethod
    def of(
        cls,
        constraint: PackedConstraint,
        ids: jax.Array | np.ndarray,
        placing: TokenLayout,
        normalize: Normalize,
        length_penalty: float,
    ) -> "Scoring":
        """From checked arguments."""
        walked = walk_ids(constraint, ids, placing, with_masks=normalize == "allowed")
        return cls(constraint, placing, walked, normalize, length_penalty)

    def start(self, first_logits: jax.Array | np.ndarray) -> Tally:
        """From the prompt's logits [B, M], which all of a request's IDs share."""
        return _start(self, first_logits)

    def add(self, tally: Tally, logits: jax.Array | np.ndarray, position: Position) -> Tally:
        """With `logits` [B, N, T, M] for the tokens from number `position` on."""
        return _add(self, tally, logits, position)

    def finish(self, tally: Tally, model_calls: ArrayLike) -> ScoreResult:
        return _finish(self, tally, model_calls)


def check_ids(ids: ArrayLike, batch: int, constraint: PackedConstraint | None) -> jax.Array | np.ndarray:
    """int32 [B, N, width]"""
    try:
        array = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    except ValueError:
        raise ValueError("the rows of ids must all have one length; pad the shorter ones with -1") from None
    if array.ndim != 3 or len(array) != batch or not array.size or array.dtype.kind not in "iu":
        raise ValueError(
            f"ids must be integers [batch={batch}, ids, length], not {array.dtype}{list(array.shape)}"
        )
    if constraint is not None:
        constraint._check_batch(batch)
        width = array.shape[2]
        if width > constraint.length or (width < constraint.length and constraint.end_token is None):
            most = "" if constraint.end_token is None else "at most "
            raise ValueError(f"ids must have {most}{constraint.length} tokens each, not {width}")
    if isinstance(array, np.ndarray):  # a large number must not wrap around to a real code
        return np.clip(array.astype(np.float64), -1, _LARGEST_CODE).astype(np.int32)
    return array.astype(jnp.int32)


def check_scoring_options(
    constraint: PackedConstraint, placing: TokenLayout, normalize: Normalize, length_penalty: float
) -> tuple[Normalize, float]:
    """The checked `normalize` and `length_penalty`."""
    check_normalize(normalize, constraint)
    if not isinstance(constraint, NoConstraint):
        return normalize, check_length_penalty(length_penalty, constraint)
    if placing.table is not None or any(placing.offsets):
        raise ValueError("with no constraint, ids are the model's own tokens: give no offsets or token_map")
    if length_penalty:
        raise ValueError(
            "length_penalty needs a constraint; with none, divide the scores by the lengths yourself"
        )
    # Every token is a code and is allowed, so the three ways to normalize are one.
    return "vocab", 0.0


@jax.jit
def _start(scoring: Scoring, first_logits: jax.Array) -> Tally:
    def start(scoring: Scoring, first_logits: jax.Array) -> Tally:
        log_probs, saw_nan = _at_position(scoring, first_logits[:, None], 0, range(1))
        return Tally(
            jnp.pad(log_probs[..., None], ((0, 0), (0, 0), (0, scoring.constraint.length - 1))), saw_nan
        )

    return scoring.constraint._layout.partition(start, *scoring.ids.allowed.shape)(scoring, first_logits)


@jax.jit
def _add(scoring: Scoring, tally: Tally, logits: jax.Array, position: Position) -> Tally:
    def add(scoring: Scoring, tally: Tally, logits: jax.Array, position: Position) -> Tally:
        levels = range(1, scoring.constraint.length)
        positions = position + jnp.arange(logits.shape[2], dtype=jnp.int32)
        log_probs, saw_nan = lax.map(
            lambda each: _at_position(scoring, each[0], each[1], levels),
            (jnp.moveaxis(logits, 2, 0), positions),
        )
        return Tally(
            lax.dynamic_update_slice_in_dim(tally.log_probs, jnp.moveaxis(log_probs, 0, 2), position, 2),
            tally.saw_nan | saw_nan.any(0),
        )

    return scoring.constraint._layout.partition(add, *tally.saw_nan.shape)(scoring, tally, logits, position)


def _at_position(
    scoring: Scoring, logits: jax.Array, position: Position, levels: range
) -> tuple[jax.Array, jax.Array]:
    """Each ID's log-probability at `position`, and whether it met NaN. `logits` are [B, N or 1, M]."""
    ids = scoring.ids
    placing = scoring.placing
    vocab_size = scoring.constraint.vocab_size

    def here(array: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(array, position, 2, keepdims=False)

    logits = with_every_code(logits, placing, levels, vocab_size)
    level = LevelLogits(logits, placing, position, levels, vocab_size, scoring.constraint._layout.on_gpu)
    zeros = jnp.zeros(logits.shape[:2], jnp.float32)
    if ids.masks is not None:
        masks = here(ids.masks)[:, : logits.shape[1]]
        scorer = level.over_codes(lambda codes: _among_allowed(codes, masks))
    elif scoring.normalize == "level":
        scorer = level.over_codes(lambda codes: Scorer.over(codes, zeros))
    else:
        scorer = Scorer.over(logits, zeros)

    rows = lax.broadcasted_iota(jnp.int32, ids.allowed.shape, 1) % logits.shape[1]
    log_probs = level.scores_of(rows, here(ids.codes), scorer)
    if ids.masks is not None:
        log_probs = jnp.where(here(ids.prefix_allowed), log_probs, -jnp.inf)
    counted = here(ids.counted) & ids.is_spelled
    return jnp.where(counted, log_probs, 0), counted & scorer.saw_nan()


def _among_allowed(codes: jax.Array, masks: jax.Array) -> Scorer:
    allowed = masked(codes, masks).reshape(*codes.shape[:2], -1)
    # The log of an empty sum would make every gradient NaN, even though nothing is scored by it.
    is_empty = (allowed == -jnp.inf).all(-1, keepdims=True)
    return Scorer.over(jnp.where(is_empty, 0, allowed), jnp.zeros(codes.shape[:2], jnp.float32))


@jax.jit
def _finish(scoring: Scoring, tally: Tally, model_calls: ArrayLike) -> ScoreResult:
    fields = scoring.constraint._layout.partition(_totals, *tally.saw_nan.shape)(scoring, tally)
    return ScoreResult(
        **fields, saw_nan=tally.saw_nan.any(1), model_calls=jnp.asarray(model_calls, jnp.int32)
    )


def _totals(scoring: Scoring, tally: Tally) -> dict[str, jax.Array]:
    ids = scoring.ids

    def add(total: jax.Array, log_probs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return total + log_probs, total + log_probs

    # One token after another, so that the sums are rounded as a search rounds them.
    start = jnp.where(ids.is_spelled, jnp.float32(0), -jnp.inf)
    totals, prefixes = lax.scan(add, start, jnp.moveaxis(tally.log_probs, 2, 0))
    prefixes = jnp.moveaxis(prefixes, 0, 2)
    if scoring.length_penalty:
        counts = (count_tokens(scoring.constraint, ids.codes) + 1).astype(jnp.float32)
        totals /= counts**scoring.length_penalty
        # A search scales a finished beam to the length of those that go on.
        growth = (lax.broadcasted_iota(jnp.float32, prefixes.shape, 2) + 1) / counts[..., None]
        prefixes = jnp.where(ids.counted, prefixes, prefixes * growth**scoring.length_penalty)

    fields = {
        "allowed": ids.allowed,
        "model_scores": totals,
        "token_log_probs": jnp.where(totals[..., None] > -jnp.inf, tally.log_probs, 0),
    }
    if ids.boosts is not None:
        fields["boosts"] = jnp.where(ids.allowed, ids.boosts[..., -1], 0)
        totals = totals + fields["boosts"]
        prefixes += ids.boosts
    fields["scores"] = jnp.where(ids.allowed, totals, -jnp.inf)
    fields["prefix_scores"] = jnp.where(ids.prefix_allowed, prefixes, -jnp.inf)
    return fields
