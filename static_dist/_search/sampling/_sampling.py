"""Constrained sampling, and the weights that measure and correct the bias of masking."""

import dataclasses
import numbers
import typing
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, check_integer
from static_dist._constraint import Candidates, Constraint, Options, PackedConstraint, check_constraint
from static_dist._search._beams import MAX_BEAM_SIZE, check_normalize
from static_dist._search._logits import LevelLogits, Normalize, Scorer, masked
from static_dist._search._loop import StepFunction, run_search
from static_dist._search._records import UNKNOWN_CALLS, Beams, Draws, SearchResult, result_fields
from static_dist._search._reorder import Reorder
from static_dist._search._select import keep_best, take_beams
from static_dist._search._strategy import Choice, Strategy
from static_dist._search.sampling import _random


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampleResult(SearchResult):
    """The sequences in the order drawn, valid ones first. `scores` are the model's own, as in beam search.

    Attributes:
      log_probs: float32 [batch, samples]: of drawing each, under the masks, temperature, top-k and top-p.
      log_kept: float32 [batch, samples]: the log of the product, over its steps, of the probability that was allowed.
      effective_size: float32 [batch]: how many unbiased samples these are worth, weighted by that product.
    """

    log_probs: jax.Array
    log_kept: jax.Array
    effective_size: jax.Array


def sample(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    *,
    key: ArrayLike,
    num_samples: int = 1,
    temperature: float = 1,
    top_k: int | None = None,
    top_p: float | None = None,
    distinct: bool = False,
    resample: bool = False,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    reorder: Reorder | None = None,
    token_map: ArrayLike | None = None,
    step_many: StepFunction | None = None,
) -> SampleResult:
    """Draws sequences that `constraint` allows. Arguments not listed are as in `beam_search`.

    Args:
      key: a seed, a JAX key, or one key for each request. It gives the same draws on every mesh.
      num_samples: for each request. The model sees them as beams.
      temperature: divides the logits. 0 is greedy.
      top_k: draws only from this many of the allowed tokens, and those that tie with the last.
      top_p: then only from the likeliest that together have this probability.
      distinct: draws without replacement, by stochastic beam search.
      resample: draws again from the samples, in proportion to `exp(log_kept)`. With more samples, the result
        tends to the model's own distribution given that the sequence is allowed.
    """
    packed = check_constraint(constraint)
    strategy = sampling_strategy(
        num_samples,
        normalize,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        distinct=distinct,
        resample=resample,
    )
    result = run_search(
        step,
        params,
        cache,
        packed,
        first_logits,
        strategies=(strategy,) * packed.length,
        placing=TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size),
        reorder=reorder,
        step_many=step_many,
        keys=_random.request_keys(key, (np.shape(first_logits) or (1,))[0]),
    )
    return typing.cast(SampleResult, result)


def sampling_strategy(num_samples: int, normalize: Normalize, **options: Any) -> Strategy:
    """The checked options of `sample`."""
    width = check_integer("num_samples", num_samples, 1, MAX_BEAM_SIZE)
    return _Sampling(width, check_normalize(normalize), **check_sampling_options(**options))


def check_sampling_options(
    temperature: object, top_k: object, top_p: object, distinct: object, resample: object
) -> dict[str, Any]:
    if not isinstance(temperature, numbers.Real) or not (
        temperature == 0 or 1e-6 <= float(temperature) <= 1e6
    ):
        raise ValueError(f"temperature must be 0, or a number from 1e-6 to 1e6, not {temperature!r}")
    if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
        raise ValueError(f"top_p must be a number above 0 and at most 1, not {top_p!r}")
    top_p = None if top_p is None or top_p == 1 else float(top_p)
    top_k = None if top_k is None else check_integer("top_k", top_k, 1, 2**31 - 1)
    if distinct and temperature == 0:
        raise ValueError("distinct samples need a temperature above 0; for the best few, use beam search")
    if resample and (distinct or temperature == 0 or top_k or top_p):
        raise ValueError("resample corrects plain sampling, not greedy, top_k, top_p or distinct")
    switches = {"distinct": bool(distinct), "resample": bool(resample)}
    return {"temperature": float(temperature), "top_k": top_k, "top_p": top_p, **switches}


@dataclasses.dataclass(frozen=True)
class _Sampling(Strategy):
    """Draws `width` continuations. See `sample` for the options."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    distinct: bool = False
    resample: bool = False

    def start(self, constraint: PackedConstraint, batch: int, keys: jax.Array | None) -> Beams:
        def empty(keys: jax.Array) -> Draws:
            zeros = jnp.zeros((batch, 1), jnp.float32)
            return Draws(keys[:, None], log_probs=zeros, log_kept=zeros, perturbed=zeros)

        draws = constraint._layout.partition(empty, batch, 1)(keys)
        return dataclasses.replace(super().start(constraint, batch, keys), _draws=draws)

    def keeps_order(self, constraint: PackedConstraint, levels: range, width: int) -> bool:
        return width == self.width and not (self.distinct and constraint._branches(levels))

    def choose(
        self, constraint: PackedConstraint, beams: Beams, level: LevelLogits, options: Options, scorer: Scorer
    ) -> Choice:
        batch, width = beams.scores.shape
        draws = beams._draws
        assert draws is not None
        if isinstance(options, Candidates):
            logits = level.listed(options)
        else:
            logits = level.over_codes(lambda codes: masked(codes, options).reshape(batch, width, -1))
        log_probs, log_kept = self._proposal(level, options, scorer, logits)
        stay = self.keeps_order(constraint, level.levels, width)
        perturbed = draws.perturbed
        slots = lax.broadcasted_iota(jnp.int32, (batch, self.width), 1)
        parents = slots if stay else jnp.zeros_like(slots)
        if self.distinct and not stay:
            columns = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            codes = options.tokens if isinstance(options, Candidates) else columns
            noise = _random.gumbel(_random.slot_keys(draws.keys, level.position), codes)
            children = _random.shift_below(
                perturbed[..., None], draws.log_probs[..., None] + log_probs + noise
            )
            parents, columns, perturbed = keep_best(children, columns, self.width, constraint._layout)

        def inherited(array: jax.Array) -> jax.Array:
            return array if stay else take_beams(array, parents)

        if not self.distinct or stay:
            perturbed = inherited(perturbed)
            keys = _random.slot_keys(inherited(draws.keys), level.position)
            columns = _random.pick(keys, inherited(_random.integer_weights(log_probs)))

        def chosen(array: jax.Array) -> jax.Array:
            return jax.vmap(lambda rows, *at: rows.at[at].get(mode="clip"))(array, parents, columns)

        scores = jax.tree.map(inherited, scorer)(chosen(logits)[..., None])[..., 0]
        return Choice(
            None if stay else parents,
            chosen(options.tokens) if isinstance(options, Candidates) else columns,
            jnp.where(perturbed > -jnp.inf, scores, -jnp.inf),
            Draws(
                inherited(draws.keys),
                inherited(draws.log_probs) + chosen(log_probs),
                inherited(draws.log_kept + log_kept),
                perturbed,
            ),
        )

    def _proposal(
        self, level: LevelLogits, options: Options, scorer: Scorer, logits: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The log-probabilities [B, K, C] to draw from, and the log of what the masks kept [B, K]."""
        zeros = jnp.zeros(logits.shape[:2], jnp.float32)
        if self.temperature not in (0, 1):
            tempered = dataclasses.replace(level, logits=level.logits.astype(jnp.float32) / self.temperature)
            scorer = tempered.scorer(options, zeros, self.normalize)
            logits = logits / self.temperature
        allowed = Scorer.over(logits, zeros)
        log_probs = allowed(logits)
        log_kept = jnp.minimum(0, (allowed.peak - scorer.peak) + (allowed.log_total - scorer.log_total))

        def among(kept: jax.Array) -> jax.Array:
            rest = jnp.where(kept, log_probs, -jnp.inf)
            return Scorer.over(rest, zeros)(rest)

        if self.temperature == 0:
            first = logits.argmax(-1, keepdims=True).astype(jnp.int32)
            log_probs = among(lax.broadcasted_iota(jnp.int32, logits.shape, 2) == first)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            log_probs = among(_random.likeliest(log_probs, jnp.ones(logits.shape, jnp.int32), self.top_k))
        if self.top_p is not None:
            log_probs = among(
                _random.likeliest(
                    log_probs, _random.integer_weights(log_probs), max(1, int(self.top_p * _random.CERTAIN))
                )
            )
        return log_probs, log_kept[..., 0]

    def finish(self, constraint: PackedConstraint, beams: Beams) -> SampleResult:
        fields = constraint._layout.partition(self._ordered, len(beams.scores), 1)(constraint, beams)
        fields["effective_size"] = fields["effective_size"][:, 0]
        return SampleResult(**fields, saw_nan=beams._saw_nan.any(1), model_calls=jnp.int32(UNKNOWN_CALLS))

    def _ordered(self, constraint: PackedConstraint, beams: Beams) -> dict[str, jax.Array]:
        fields = result_fields(constraint, beams)
        draws = beams._draws
        assert draws is not None
        log_probs, log_kept, perturbed = (
            jnp.where(fields["valid"], array, -jnp.inf)
            for array in (draws.log_probs, draws.log_kept, draws.perturbed)
        )
        shares = Scorer.over(log_kept[:, None], jnp.zeros((len(log_kept), 1), jnp.float32))(log_kept[:, None])
        if self.resample:
            keys = _random.slot_keys(draws.keys, constraint.length)
            order = _random.pick(keys, _random.integer_weights(shares))
        else:
            order = jnp.argsort(perturbed, axis=1, stable=True, descending=True)
        fields |= {"log_probs": log_probs, "log_kept": log_kept}
        squares = jnp.exp(2 * shares).sum(-1)
        size = {"effective_size": jnp.where(squares > 0, 1 / squares, 0)}
        return {name: take_beams(field, order) for name, field in fields.items()} | size
