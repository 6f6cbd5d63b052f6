"""The strategy that draws continuations, and the weights that measure and correct the bias of masking."""

import dataclasses
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import check_integer
from static_dist._constraint import Candidates, Options, PackedConstraint
from static_dist._search._beams import MAX_BEAM_SIZE, check_normalize
from static_dist._search._logits import LevelLogits, Normalize, Scorer, masked, take_beams
from static_dist._search._records import UNKNOWN_CALLS, Beams, Draws, SearchResult, result_fields
from static_dist._search._select import keep_best
from static_dist._search._strategy import Choice, Strategy
from static_dist._search.sampling import _random
from static_dist._search.sampling._options import request_settings, unpack_settings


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


def sampling_strategy(
    constraint: PackedConstraint,
    batch: int,
    *,
    key: ArrayLike,
    num_samples: int,
    temperature: ArrayLike,
    top_k: int | None,
    top_p: ArrayLike | None,
    distinct: bool,
    resample: bool,
    normalize: Normalize,
    token_log_probs: bool,
) -> tuple["Sampling", jax.Array]:
    """The checked options of `sample`: those that shape the program, and each request's own, for its `start`."""
    if constraint._is_boosted:
        raise ValueError(
            "a boost steers beam search, and has no meaning for sampling; restrict the constraint without boost"
        )
    width = check_integer("num_samples", num_samples, 1, MAX_BEAM_SIZE)
    settings = request_settings(
        batch,
        key=key,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        distinct=distinct,
        resample=resample,
    )
    strategy = Sampling(
        width,
        check_normalize(normalize, constraint),
        token_log_probs=bool(token_log_probs),
        has_temperature=not (_is_plainly(temperature, 0) or _is_plainly(temperature, 1)),
        may_be_greedy=not (_is_plainly(temperature, 1) or distinct or resample),
        top_k=None if top_k is None else int(top_k),
        has_top_p=not (top_p is None or _is_plainly(top_p, 1)),
        distinct=bool(distinct),
        resample=bool(resample),
    )
    return strategy, settings


def _is_plainly(value: object, number: int) -> bool:
    return isinstance(value, numbers.Real) and value == number


class _Cut(NamedTuple):
    by_count: jax.Array  # bool []: each token weighs 1, and not its probability
    targets: jax.Array  # int32 [B, K, 1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling(Strategy):
    """Draws `width` continuations. See `sample` for the options."""

    has_temperature: bool  # whether the logits need dividing
    may_be_greedy: bool
    top_k: int | None
    has_top_p: bool
    distinct: bool
    resample: bool

    def start(self, constraint: PackedConstraint, batch: int, settings: jax.Array | None) -> Beams:
        """`settings` are from `sampling_strategy`."""

        def with_draws(beams: Beams, settings: jax.Array) -> Beams:
            keys, temperatures, top_p_weights = unpack_settings(settings[:, None])
            positions = constraint.length + self.resample
            draws = Draws(
                random_words=_random.random_words(keys[:, 0], self.width, positions, as_keys=self.distinct),
                temperatures=jnp.broadcast_to(temperatures, (batch, self.width)),
                top_p_weights=jnp.broadcast_to(top_p_weights, (batch, self.width)),
                log_probs=beams.scores,
                log_kept=beams.scores,
                perturbed=beams.scores,
            )
            has_bad_options = top_p_weights == 0
            scores = jnp.where(has_bad_options, -jnp.inf, beams.scores)
            return dataclasses.replace(
                beams, scores=scores, _saw_nan=has_bad_options, _draws=draws, _cutoffs=None
            )

        empty = super().start(constraint, batch, None)
        return constraint._layout.partition(with_draws, batch, 1)(empty, settings)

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
        # Without these barriers, XLA compiles the work again inside each of the operations that read its result.
        logits = lax.optimization_barrier(logits)
        log_probs, log_kept = lax.optimization_barrier(self._proposal(level, options, scorer, logits, draws))
        words = lax.dynamic_index_in_dim(draws.random_words, level.position, 2, keepdims=False)
        stay = self.keeps_order(constraint, level.levels, width)
        slots = lax.broadcasted_iota(jnp.int32, (batch, self.width), 1)
        if self.distinct and not stay:
            columns = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            codes = options.tokens if isinstance(options, Candidates) else columns
            noise = _random.gumbel(words[:, :width], codes)
            children = _random.shift_below(
                draws.perturbed[..., None], draws.log_probs[..., None] + log_probs + noise
            )
            parents, columns, perturbed = keep_best(children, columns, self.width, constraint._layout)
        else:
            parents = slots if stay else jnp.zeros_like(slots)
            perturbed = jnp.broadcast_to(draws.perturbed, slots.shape)
            has_choice = logits.shape[-1] > 1
            columns = _random.pick(words, _random.integer_weights(log_probs)) if has_choice else 0 * slots

        def inherited(array: jax.Array) -> jax.Array:
            return array if stay else take_beams(array, parents)

        def chosen(array: jax.Array) -> jax.Array:
            if array.shape[-1] == 1:
                return inherited(array[..., 0])
            return jax.vmap(lambda rows, *at: rows.at[at].get(mode="clip"))(array, parents, columns)

        scores = jax.tree.map(inherited, scorer)(chosen(logits)[..., None])[..., 0]
        return Choice(
            parents=None if stay else parents,
            codes=chosen(options.tokens) if isinstance(options, Candidates) else columns,
            scores=jnp.where(perturbed > -jnp.inf, scores, -jnp.inf),
            draws=dataclasses.replace(
                draws,
                log_probs=inherited(draws.log_probs) + chosen(log_probs),
                log_kept=inherited(draws.log_kept + log_kept),
                perturbed=perturbed,
            ),
        )

    def _proposal(
        self, level: LevelLogits, options: Options, scorer: Scorer, logits: jax.Array, draws: Draws
    ) -> tuple[jax.Array, jax.Array]:
        """The log-probabilities [B, K, C] to draw from, and the log of what the masks kept [B, K]."""
        zeros = jnp.zeros(logits.shape[:2], jnp.float32)
        temperatures = draws.temperatures[:, : logits.shape[1], None]
        if self.has_temperature:
            scales = 1 / jnp.where(temperatures == 0, 1, temperatures)
            tempered = dataclasses.replace(level, logits=level.logits.astype(jnp.float32) * scales)
            scorer = tempered.scorer(options, zeros, self.normalize)
            logits = logits * scales
        if logits.shape[-1] == 1:
            return zeros[..., None], jnp.minimum(0, (logits - scorer.peak) - scorer.log_total)[..., 0]

        allowed = Scorer.over(logits, zeros)
        log_probs = allowed(logits)
        log_kept = jnp.minimum(0, (allowed.peak - scorer.peak) + (allowed.log_total - scorer.log_total))

        if self.may_be_greedy:
            first = logits.argmax(-1, keepdims=True).astype(jnp.int32)
            is_first = lax.broadcasted_iota(jnp.int32, logits.shape, 2) == first
            log_probs = jnp.where(temperatures == 0, jnp.where(is_first, jnp.float32(0), -jnp.inf), log_probs)
        return self._truncated(log_probs, draws), log_kept[..., 0]

    def _truncated(self, log_probs: jax.Array, draws: Draws) -> jax.Array:
        """`log_probs` after top-k and then top-p. Each keeps the likeliest tokens, up to a total weight."""
        top_p_weights = draws.top_p_weights[:, : log_probs.shape[1], None]
        cuts = []
        if self.top_k is not None and self.top_k < log_probs.shape[-1]:
            cuts.append(_Cut(by_count=jnp.bool(True), targets=jnp.full_like(top_p_weights, self.top_k)))
        if self.has_top_p:
            cuts.append(_Cut(by_count=jnp.bool(False), targets=top_p_weights))

        def apply(log_probs: jax.Array, cut: _Cut) -> tuple[jax.Array, None]:
            weights = jnp.where(cut.by_count, 1, _random.integer_weights(log_probs))
            rest = jnp.where(_random.likeliest(log_probs, weights, cut.targets), log_probs, -jnp.inf)
            normalized = Scorer.over(rest, jnp.zeros(rest.shape[:2], jnp.float32))(rest)
            return jnp.where(cut.targets < _random.CERTAIN, normalized, log_probs), None

        if not cuts:
            return log_probs
        # As a loop, the two are compiled once.
        return lax.scan(apply, log_probs, jax.tree.map(lambda *each: jnp.stack(each), *cuts))[0]

    def finish(self, constraint: PackedConstraint, beams: Beams) -> SampleResult:
        fields = constraint._layout.partition(self._ordered, len(beams.scores), 1)(constraint, beams)
        fields["effective_size"] = fields["effective_size"][:, 0]
        saw_nan = beams._saw_nan.any(1)
        certain = jnp.zeros_like(saw_nan, jnp.int32)
        return SampleResult(**fields, saw_nan=saw_nan, certain=certain, model_calls=jnp.int32(UNKNOWN_CALLS))

    def _ordered(self, constraint: PackedConstraint, beams: Beams) -> dict[str, jax.Array]:
        fields = result_fields(constraint, beams)
        draws = beams._draws
        assert draws is not None
        valid = fields["valid"]
        log_kept = jnp.where(valid, draws.log_kept, -jnp.inf)
        shares = Scorer.over(log_kept[:, None], jnp.zeros((len(log_kept), 1), jnp.float32))(log_kept[:, None])
        if self.resample:
            order = _random.pick(draws.random_words[:, :, -1], _random.integer_weights(shares))
        elif self.distinct:
            order = jnp.argsort(
                jnp.where(valid, draws.perturbed, -jnp.inf), axis=1, stable=True, descending=True
            )
        else:
            order = jax.vmap(_valid_first)(valid)
        fields |= {"log_probs": jnp.where(valid, draws.log_probs, -jnp.inf), "log_kept": log_kept}
        squares = jnp.exp(2 * shares).sum(-1)
        size = {"effective_size": jnp.where(squares > 0, 1 / squares, 0)}
        return {name: take_beams(field, order) for name, field in fields.items()} | size


def _valid_first(valid: jax.Array) -> jax.Array:
    """int32 [K]: the valid slots in order, and then the others. It needs no sort, which a GPU is slow at."""
    slots = jnp.arange(len(valid), dtype=jnp.int32)
    valid_so_far = valid.cumsum(dtype=jnp.int32)
    places = jnp.where(valid, valid_so_far - 1, valid_so_far[-1] + slots - valid_so_far)
    return slots.at[places].set(slots, unique_indices=True, mode="promise_in_bounds")
