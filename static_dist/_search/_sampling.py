"""Constrained sampling, and the weights that measure and correct the bias of masking.

Sums that decide a draw are taken over integers, so that no mesh rounds them differently.
"""

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import check_integer, is_integer, per_level
from static_dist._constraint import Candidates, Constraint, Options, Position, check_constraint
from static_dist._search import _beams, _search
from static_dist._search._beams import Beams, Choice, Rule, SearchResult
from static_dist._search._reorder import Reorder
from static_dist._search._select import Normalize, Scorer, Step, keep_best, masked, take_beams

_ONE = 2**30  # a probability of 1, as an integer
_IMPL = "threefry2x32"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SampleResult(SearchResult):
    """The sequences in the order drawn, valid ones first. `scores` are the model's own, as in beam search."""

    log_probs: jax.Array  # float32 [B, K]: of drawing each, under the masks, temperature, top-k and top-p
    log_kept: (
        jax.Array
    )  # float32 [B, K]: log of the product, over its steps, of the probability that was allowed
    effective_size: jax.Array  # float32 [B]: how many unbiased samples these are worth, weighted by that


def sample(
    step: _search.StepFunction,
    params: Any,
    cache: Any,
    constraint: Constraint,
    first_logits: jax.Array,
    *,
    key: Any,
    num_samples: int = 1,
    temperature: float = 1,
    top_k: int | None = None,
    top_p: float | None = None,
    distinct: bool = False,
    resample: bool = False,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    reorder: Reorder | None = None,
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
    offsets = per_level("offsets", offsets, check_constraint(constraint).length, 0)
    rule = _Draw(
        check_integer("num_samples", num_samples, 1, _beams.MAX_BEAM_SIZE),
        offsets,
        _beams.check_normalize(normalize),
        **check_sampling_options(temperature, top_k, top_p, distinct, resample),
    )
    keys = _request_keys(key, (np.shape(first_logits) or (1,))[0])
    return _search.run(
        step, params, cache, constraint, first_logits, (rule,) * len(offsets), reorder, key=keys
    )


def check_sampling_options(
    temperature: Any, top_k: Any, top_p: Any, distinct: Any, resample: Any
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


def _request_keys(key: Any, batch: int) -> jax.Array:
    """uint32 [B, 2]"""
    if is_integer(key):
        key = jnp.uint32(check_integer("key", key, 0, 2**32 - 1))
    if isinstance(key, jax.Array) and key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
        key = jax.random.key(key.astype(jnp.uint32))
    if getattr(key, "dtype", None) == np.uint32 and key.shape[-1:] == (2,):
        key = jax.random.wrap_key_data(key)
    typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed or key.shape not in ((), (batch,)):
        raise ValueError(f"key must be a seed, a JAX key, or keys [batch={batch}], not {key!r:.80}")
    if key.shape == ():
        key = jax.vmap(jax.random.fold_in, (None, 0))(key, np.arange(batch, dtype=np.uint32))
    return jax.vmap(lambda one: jax.random.bits(one, (2,), jnp.uint32))(key)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Draws:
    keys: jax.Array  # uint32 [B, K, 2], equal within a request
    log_probs: jax.Array  # float32 [B, K]
    log_kept: jax.Array
    perturbed: jax.Array  # for distinct samples: `log_probs` with Gumbel noise, at most the parent's


@dataclasses.dataclass(frozen=True)
class _Draw(Rule):
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    distinct: bool = False
    resample: bool = False

    def start(self, constraint: Constraint, batch: int, key: Any) -> Beams:
        def empty(keys: jax.Array) -> _Draws:
            return _Draws(keys[:, None], *[jnp.zeros((batch, 1), jnp.float32)] * 3)

        draws = constraint._layout.partition(empty, batch, 1)(key)
        return dataclasses.replace(super().start(constraint, batch, key), _draws=draws)

    def keeps_order(self, constraint: Constraint, levels: range, width: int) -> bool:
        return width == self.width and not (self.distinct and constraint._branches(levels))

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
        (batch, width), draws = beams.scores.shape, beams._draws
        if isinstance(options, Candidates):
            logits = step.listed(options)
        else:
            logits = step.over_codes(lambda codes: masked(codes, options).reshape(batch, width, -1))
        log_probs, log_kept = self._proposal(step, options, scorer, logits)
        stay = self.keeps_order(constraint, levels, width)
        perturbed, slots = draws.perturbed, lax.broadcasted_iota(jnp.int32, (batch, self.width), 1)
        parents = slots if stay else jnp.zeros_like(slots)
        if self.distinct and not stay:
            columns = lax.broadcasted_iota(jnp.int32, logits.shape, 2)
            codes = options.tokens if isinstance(options, Candidates) else columns
            noise = _gumbel(_slot_keys(draws.keys, position), codes)
            children = _below(perturbed[..., None], draws.log_probs[..., None] + log_probs + noise)
            parents, columns, perturbed = keep_best(children, columns, self.width, constraint._layout)

        def inherited(array: jax.Array) -> jax.Array:
            return array if stay else take_beams(array, parents)

        if not self.distinct or stay:
            perturbed, weights = inherited(perturbed), inherited(_weights(log_probs))
            columns = _pick(_slot_keys(inherited(draws.keys), position), weights)

        def chosen(array: jax.Array) -> jax.Array:
            return jax.vmap(lambda rows, *at: rows.at[at].get(mode="clip"))(array, parents, columns)

        scores = jax.tree.map(inherited, scorer)(chosen(logits)[..., None])[..., 0]
        return Choice(
            None if stay else parents,
            chosen(options.tokens) if isinstance(options, Candidates) else columns,
            jnp.where(perturbed > -jnp.inf, scores, -jnp.inf),
            _Draws(
                inherited(draws.keys),
                inherited(draws.log_probs) + chosen(log_probs),
                inherited(draws.log_kept + log_kept),
                perturbed,
            ),
        )

    def _proposal(
        self, step: Step, options: Options, scorer: Scorer, logits: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The log-probabilities [B, K, C] to draw from, and the log of what the masks kept [B, K]."""
        zeros, heat = jnp.zeros(logits.shape[:2], jnp.float32), self.temperature or 1
        if heat != 1:
            heated = dataclasses.replace(step, logits=step.logits.astype(jnp.float32) / heat)
            scorer, logits = heated.scorer(options, zeros, self.normalize), logits / heat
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
            log_probs = among(_likeliest(log_probs, jnp.ones(logits.shape, jnp.int32), self.top_k))
        if self.top_p is not None:
            log_probs = among(_likeliest(log_probs, _weights(log_probs), max(1, int(self.top_p * _ONE))))
        return log_probs, log_kept[..., 0]

    def finish(self, constraint: Constraint, beams: Beams) -> SampleResult:
        fields = constraint._layout.partition(self._ordered, len(beams.scores), 1)(constraint, beams)
        fields["effective_size"] = fields["effective_size"][:, 0]
        return SampleResult(**fields, saw_nan=beams._saw_nan.any(1), model_calls=jnp.int32(0))

    def _ordered(self, constraint: Constraint, beams: Beams) -> dict[str, jax.Array]:
        fields, draws = _beams.whole(constraint, beams), beams._draws
        log_probs, log_kept, perturbed = (
            jnp.where(fields["valid"], array, -jnp.inf)
            for array in (draws.log_probs, draws.log_kept, draws.perturbed)
        )
        shares = Scorer.over(log_kept[:, None], jnp.zeros((len(log_kept), 1), jnp.float32))(log_kept[:, None])
        if self.resample:
            keys = _slot_keys(draws.keys, constraint.length)
            order = _pick(keys, _weights(shares))
        else:
            order = jnp.argsort(perturbed, axis=1, stable=True, descending=True)
        fields |= {"log_probs": log_probs, "log_kept": log_kept}
        squares = jnp.exp(2 * shares).sum(-1)
        size = {"effective_size": jnp.where(squares > 0, 1 / squares, 0)}
        return {name: take_beams(field, order) for name, field in fields.items()} | size


def _weights(log_probs: jax.Array) -> jax.Array:
    return jnp.round(jnp.exp(log_probs) * _ONE).astype(jnp.int32)


def _each_beam(function: Any) -> Any:
    return jax.vmap(jax.vmap(function))


def _slot_keys(keys: jax.Array, position: Position) -> jax.Array:
    """Keys [B, K] that depend on the request's key, the position and the slot, and on nothing else."""

    def derive(data: jax.Array, slot: jax.Array) -> jax.Array:
        return jax.random.fold_in(
            jax.random.fold_in(jax.random.wrap_key_data(data, impl=_IMPL), position), slot
        )

    return _each_beam(derive)(keys, lax.broadcasted_iota(jnp.int32, keys.shape[:2], 1))


def _pick(keys: jax.Array, weights: jax.Array) -> jax.Array:
    """int32 [B, K]: for each key a column of `weights` [B, K or 1, C], drawn in proportion."""
    sums = weights.cumsum(-1, dtype=jnp.int32)
    totals = jnp.broadcast_to(jnp.maximum(1, sums[..., -1]), keys.shape)
    points = _each_beam(lambda key, total: jax.random.randint(key, (), 0, total, jnp.int32))(keys, totals)
    find = functools.partial(jnp.searchsorted, side="right", method="scan_unrolled")
    columns = _each_beam(find)(sums, points.reshape(*sums.shape[:2], -1))
    return jnp.minimum(columns.reshape(keys.shape).astype(jnp.int32), weights.shape[-1] - 1)


def _likeliest(log_probs: jax.Array, weights: jax.Array, target: int) -> jax.Array:
    """The likeliest columns whose `weights` reach `target`. It finds the cut bit by bit, with no sort."""
    order = jnp.abs(log_probs).view(jnp.int32)

    def refine(number: jax.Array, cut: jax.Array) -> jax.Array:
        bit = jnp.int32(2**30) >> number.astype(jnp.int32)
        reached = jnp.where(order < cut + bit, weights, 0).sum(-1, jnp.int32, keepdims=True)
        return jnp.where(reached < target, cut + bit, cut)

    return order <= lax.fori_loop(0, 31, refine, jnp.zeros_like(order[..., :1]))


def _gumbel(keys: jax.Array, codes: jax.Array) -> jax.Array:
    """Noise [B, K, C] that depends on each code, not on the column that it stands in."""
    mixed = _each_beam(jax.vmap(jax.random.fold_in, (None, 0)))(keys, codes)
    uniform = ((jax.random.key_data(mixed)[..., 0] >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(-jnp.log(uniform))


def _below(parent: jax.Array, children: jax.Array) -> jax.Array:
    """Shifts Gumbel draws so that their maximum is the parent's (Kool, van Hoof and Welling, 2019)."""
    gap = parent - children + jnp.log(-jnp.expm1(children - children.max(-1, keepdims=True)))
    return jnp.where(children > -jnp.inf, parent - jnp.logaddexp(0, gap), -jnp.inf)
