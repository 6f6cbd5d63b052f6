"""The records of a search: its beams while it runs, and its result."""

import dataclasses

import jax
import jax.numpy as jnp

from static_dist._base import static
from static_dist._constraint import PackedConstraint, State, beam_shape
from static_dist._search._select import take_beams

UNKNOWN_CALLS = -1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    """What sampling keeps for each beam."""

    keys: jax.Array  # uint32 [B, K, 2], equal within a request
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
      scores: float32 [batch, beams]; -inf for an empty slot.
    """

    tokens: jax.Array
    parents: jax.Array
    scores: jax.Array
    _codes: jax.Array  # int32 [B, K, L]; -1 where not yet chosen
    _state: State
    _saw_nan: jax.Array  # bool [B, K], equal within a request
    _draws: Draws | None = None
    _length_penalty: float = static(default=0.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchResult:
    """The IDs found, best first.

    Attributes:
      tokens: int32 [batch, beams, length]: the catalog's codes, not the model's tokens; -1 where not valid.
      lengths: int32 [batch, beams]: the tokens before the end token, which also pads; 0 where not valid.
      scores: float32 [batch, beams]: sums of log-probabilities; -inf where not valid.
      valid: bool [batch, beams]: False for slots beyond the IDs that could be reached.
      saw_nan: bool [batch]: the model gave NaN or +inf for some beam, which was dropped.
      model_calls: int32 []: how often the model ran after the prompt, or -1 if the caller ran it.
    """

    tokens: jax.Array
    lengths: jax.Array
    scores: jax.Array
    valid: jax.Array
    saw_nan: jax.Array
    model_calls: jax.Array


@jax.jit
def empty_beams(constraint: PackedConstraint, state: State) -> Beams:
    def empty(state: State) -> Beams:
        zeros = jnp.zeros(beam_shape(state), jnp.int32)
        return Beams(
            tokens=zeros,
            parents=zeros,
            scores=zeros.astype(jnp.float32),
            _codes=jnp.full((*zeros.shape, constraint.length), -1, jnp.int32),
            _state=state,
            _saw_nan=zeros.astype(bool),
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
    return {
        "tokens": jnp.where(valid[..., None], codes, -1),
        "lengths": jnp.where(valid, counts, 0),
        "scores": jnp.where(valid, scores, -jnp.inf),
        "valid": valid,
    }


@jax.jit
def best_first(constraint: PackedConstraint, beams: Beams) -> SearchResult:
    def ranked(constraint: PackedConstraint, beams: Beams) -> dict[str, jax.Array]:
        fields = result_fields(constraint, beams)
        order = jnp.argsort(fields["scores"], axis=1, stable=True, descending=True)
        return {name: take_beams(field, order) for name, field in fields.items()}

    fields = constraint._layout.partition(ranked, len(beams.scores), 1)(constraint, beams)
    return SearchResult(**fields, saw_nan=beams._saw_nan.any(1), model_calls=jnp.int32(UNKNOWN_CALLS))
