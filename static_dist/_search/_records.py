"""The records of a search: its beams while it runs, and its result."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from static_dist._base import static
from static_dist._constraint import PackedConstraint, State, beam_shape
from static_dist._search._logits import take_beams

UNKNOWN_CALLS = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """What sampling keeps. The first three belong to the slots of its full width, and the rest follow the beams."""

    random_words: jax.Array  # uint32 [B, width, positions, 2]
    temperatures: jax.Array  # float32 [B, width], equal within a request
    top_p_weights: jax.Array  # int32 [B, width], likewise
    log_probs: jax.Array  # float32 [B, K]
    log_kept: jax.Array
    perturbed: jax.Array  # for distinct samples: `log_probs` with Gumbel noise, at most the parent's


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Beams:
    """A search in progress. Live beams stand in ID order, which is what settles ties.

    Attributes:
      tokens: int32 [batch, beams]: each beam's last token in the model's vocabulary, to feed the model.
      parents: int32 [batch, beams]: the previous step's beam that each continues, to reorder the cache.
      scores: float32 [batch, beams]: sums of log-probabilities, without boosts; -inf for an empty slot.
    """

    tokens: jax.Array
    parents: jax.Array
    scores: jax.Array
    _codes: jax.Array  # int32 [B, K, L]; -1 where not yet chosen
    _state: State
    _saw_nan: jax.Array  # bool [B, K], equal within a request
    _draws: Draws | None = None
    _widths: jax.Array | None = None  # int32 [B, K], equal within a request: the most beams that it keeps
    _length_penalty: float = static(default=0.0)
    # float32 [B, K, L], equal within a request. See `SearchResult`. None if nothing can be proved from them.
    _cutoffs: jax.Array | None = None
    _token_log_probs: jax.Array | None = None  # float32 [B, K, L]; None unless they were asked for


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The IDs found, best first.

    Attributes:
      tokens: int32 [batch, beams, length]: the catalog's codes, not the model's tokens; -1 where not valid.
      lengths: int32 [batch, beams]: the tokens before the end token, which also pads; 0 where not valid.
      scores: float32 [batch, beams]: sums of log-probabilities, plus any boosts; -inf where not valid.
      valid: bool [batch, beams]: False for slots beyond the IDs that could be reached.
      saw_nan: bool [batch]: the model gave NaN or +inf for some beam, which was dropped.
      model_calls: int32 []: how often the model ran after the prompt, or -1 if the caller ran it.
      certain: int32 [batch]: this many leading results are provably the best of all that the request allows.
      model_scores: under a boost, float32 [batch, beams]: `scores` without it. Otherwise None.
      boosts: under a boost, float32 [batch, beams]: that of each ID's best item; 0 where not valid. Otherwise None.
      token_log_probs: if asked for, float32 [batch, beams, length]: each token's log-probability, the end token's
        too; 0 after that, and where not valid. Otherwise None.
    """

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array
    valid: jax.Array
    saw_nan: jax.Array
    model_calls: jax.Array
    _: dataclasses.KW_ONLY
    certain: jax.Array | None = None
    model_scores: jax.Array | None = None
    boosts: jax.Array | None = None
    token_log_probs: jax.Array | None = None
    # float32 [B, L]: the worst score, boost included, that each level kept; -inf if it had room for every beam.
    cutoffs: jax.Array | None = None


@functools.partial(jax.jit, static_argnums=2)
def empty_beams(constraint: PackedConstraint, state: State, token_log_probs: bool = False) -> Beams:
    def empty(state: State) -> Beams:
        zeros = jnp.zeros(beam_shape(state), jnp.int32)
        by_level = (*zeros.shape, constraint.length)
        return Beams(
            tokens=zeros,
            parents=zeros,
            scores=zeros.astype(jnp.float32),
            _codes=jnp.full(by_level, -1, jnp.int32),
            _state=state,
            _saw_nan=zeros.astype(bool),
            _cutoffs=jnp.full(by_level, -jnp.inf, jnp.float32),
            _token_log_probs=jnp.zeros(by_level, jnp.float32) if token_log_probs else None,
        )

    return constraint._layout.partition(empty, *beam_shape(state))(state)


def count_tokens(constraint: PackedConstraint, codes: jax.Array) -> jax.Array:
    """int32 [B, K]: the codes so far, without the end token."""
    taken = codes >= 0 if constraint.end_token is None else (codes >= 0) & (codes != constraint.end_token)
    return taken.sum(-1, dtype=jnp.int32)


def result_fields(constraint: PackedConstraint, beams: Beams) -> dict[str, jax.Array]:
    """A result's fields [B, K, ...], in the beams' order."""
    codes = beams._codes
    scores = beams.scores
    counts = count_tokens(constraint, codes)
    if beams._length_penalty:
        scores /= (counts + 1).astype(jnp.float32) ** beams._length_penalty
    if constraint.end_token is not None:
        codes = jnp.where(codes < 0, constraint.end_token, codes)
    valid = (scores > -jnp.inf) & constraint._finished(beams._state) & constraint._confirm(codes, counts)
    fields = {
        "tokens": jnp.where(valid[..., None], codes, -1),
        "lengths": jnp.where(valid, counts, 0),
        "scores": jnp.where(valid, scores, -jnp.inf),
        "valid": valid,
    }
    if constraint._is_boosted:
        fields["model_scores"] = fields["scores"]
        fields["boosts"] = jnp.where(valid, constraint._boost(beams._state), 0)
        fields["scores"] = fields["model_scores"] + fields["boosts"]
    if beams._token_log_probs is not None:
        fields["token_log_probs"] = jnp.where(valid[..., None], beams._token_log_probs, 0)
    return fields


@jax.jit
def best_first(constraint: PackedConstraint, beams: Beams) -> SearchResult:
    def ranked(constraint: PackedConstraint, beams: Beams) -> dict[str, jax.Array]:
        fields = result_fields(constraint, beams)
        order = jnp.argsort(fields["scores"], axis=1, stable=True, descending=True)
        fields = {name: take_beams(field, order) for name, field in fields.items()}
        return fields if beams._cutoffs is None else fields | {"cutoffs": beams._cutoffs.max(1)}

    fields = constraint._layout.partition(ranked, len(beams.scores), 1)(constraint, beams)
    return SearchResult(
        **fields,
        certain=_count_certain(fields["scores"], fields.get("cutoffs"), beams._length_penalty),
        saw_nan=beams._saw_nan.any(1),
        model_calls=jnp.int32(UNKNOWN_CALLS),
    )


def _count_certain(scores: jax.Array, cutoffs: jax.Array | None, length_penalty: float) -> jax.Array:
    """int32 [B]: how many of `scores` [B, K] no dropped beam could have matched.

    A score only falls as its ID grows, and so does the best boost within reach. So a dropped beam ends no higher
    than the worst that its level kept. What the last level drops has already lost to every result.
    """
    if cutoffs is None:
        return jnp.zeros_like(scores[:, 0], jnp.int32)
    bound = cutoffs[:, :-1].max(1, initial=-jnp.inf, keepdims=True)
    if length_penalty:  # scores can then rise, so the proof needs a search that dropped nothing
        bound = jnp.where(bound > -jnp.inf, jnp.inf, bound)
    return (scores > bound).sum(1, dtype=jnp.int32)
