"""A whole search as one compiled program: a few levels unrolled, and then a loop for each phase."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._base import ArraysAndSettings, Setting, TokenLayout
from static_dist._constraint import PackedConstraint, Phase, Position, State, Tails
from static_dist._search._beams import extend
from static_dist._search._calls import OutputChecks, check_first_logits, check_has_vocab, check_steady
from static_dist._search._records import Beams, SearchResult
from static_dist._search._reorder import Reorder, add_beam_axis, reorder_default
from static_dist._search._strategy import Strategy
from static_dist._search._tails import spell_out, tokens_ahead

StepFunction = Callable[[Any, Any, jax.Array, Position], tuple[jax.Array, Any]]
"""The model: `step(params, cache, tokens, position) -> (logits, cache)`. See `beam_search`."""

# `step_many` is compiled once for each count of tokens that it may get.
_MOST_TOKENS_A_CALL = 6
_TOKENS_A_CALL_IF_LENGTHS_VARY = 4


def run_search(
    step: StepFunction,
    params: Any,
    cache: Any,
    constraint: PackedConstraint,
    first_logits: jax.Array,
    *,
    strategies: tuple[Strategy, ...],
    placing: TokenLayout,
    reorder: Reorder | None,
    step_many: StepFunction | None,
    stop_early: bool = False,
    settings: jax.Array | None = None,
) -> SearchResult:
    """A search with one of `strategies` for each level. `settings` are for their `start`."""
    check_has_vocab(params, strategies[0].normalize)
    needed_codes = check_first_logits(first_logits, constraint, placing)
    functions = tuple(map(Setting.of_function, (step, step_many, reorder)))
    traced = ArraysAndSettings.of(params)
    return _compiled(
        functions,
        strategies,
        stop_early,
        needed_codes,
        traced,
        cache,
        constraint,
        first_logits,
        placing,
        settings,
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    functions: tuple[Setting, ...],
    strategies: tuple[Strategy, ...],
    stop_early: bool,
    needed_codes: int | None,
    params: ArraysAndSettings,
    cache: Any,
    constraint: PackedConstraint,
    first_logits: jax.Array,
    placing: TokenLayout,
    settings: jax.Array | None,
) -> SearchResult:
    step, step_many, reorder = (function.value for function in functions)
    if reorder is None:
        reorder = reorder_default
        cache = add_beam_axis(cache, len(first_logits))
    search = _Search(
        step=step,
        step_many=step_many,
        reorder=reorder,
        params=params.value,
        constraint=constraint,
        placing=placing,
        strategies=strategies,
        stop_early=stop_early,
        needed_codes=needed_codes,
    )
    return search.run(cache, first_logits, settings)


class _Progress(NamedTuple):
    """What the loops carry."""

    position: jax.Array  # of the next token
    model_calls: jax.Array
    beams: Beams
    cache: Any


@dataclasses.dataclass(frozen=True)
class _Search:
    step: StepFunction
    step_many: StepFunction | None
    reorder: Reorder
    params: Any
    constraint: PackedConstraint
    placing: TokenLayout
    strategies: tuple[Strategy, ...]
    stop_early: bool
    needed_codes: int | None

    def run(self, cache: Any, first_logits: jax.Array, settings: jax.Array | None) -> SearchResult:
        constraint = self.constraint
        first = self.strategies[0]
        beams = first.start(constraint, len(first_logits), settings)
        beams = extend(constraint, beams, first_logits[:, None], self.placing, 0, range(1), first)
        # These parents may be constants, and XLA would take seconds to fold a gather from a cache of zeros.
        cache = self.reorder(cache, lax.optimization_barrier(beams.parents))
        progress = _Progress(jnp.int32(1), jnp.int32(0), beams, cache)
        rest = range(unrolled_levels(self.strategies, self.stop_early), constraint.length)
        for level in range(1, rest.start):
            progress = self._one_token(constraint, range(level, level + 1), self.strategies[level], progress)
        if rest:
            progress = self._loop_over(rest, progress)
        result = self.strategies[-1].finish(constraint, progress.beams)
        return dataclasses.replace(result, model_calls=progress.model_calls)

    def _loop_over(self, levels: range, progress: _Progress) -> _Progress:
        constraint = self.constraint
        tails = constraint._tails(levels)
        if constraint._layout.on_gpu and not self._can_skip_calls(tails):
            return self._every_level(levels, tails, progress)
        no_choice_left = (
            constraint._settled if self.stop_early else tails.reached if tails else constraint._ended
        )
        for phase in constraint._phases(levels):
            progress = self._phase(phase, no_choice_left, progress)
        if self.stop_early:
            return progress._replace(beams=spell_out(constraint, progress.beams, progress.position, levels))
        return self._along_tails(tails, progress) if tails else progress

    def _can_skip_calls(self, tails: Tails | None) -> bool:
        takes_many = self.step_many is not None and tails is not None and len(tails.levels) > 1
        return takes_many or self.stop_early or self.constraint.end_token is not None

    def _every_level(self, levels: range, tails: Tails | None, progress: _Progress) -> _Progress:
        """Loops whose lengths are fixed. To end one early, a GPU would have to wait for the host at each step."""

        def step(phase: Phase, position: jax.Array, progress: _Progress) -> _Progress:
            after = self._one_token(phase.view, phase.levels, self.strategies[-1], progress)
            check_steady(progress.cache, after.cache)
            return after

        phases = self.constraint._phases(levels) + ([Phase(tails.view, tails.levels)] if tails else [])
        start = levels.start
        for phase in phases:
            if start < phase.levels.stop:
                progress = lax.fori_loop(start, phase.levels.stop, functools.partial(step, phase), progress)
                start = phase.levels.stop
        return progress

    def _phase(self, phase: Phase, done: Callable[[State], jax.Array], progress: _Progress) -> _Progress:
        def over(state: State) -> jax.Array:
            return done(state).all() if phase.until is None else done(state).all() | phase.until(state)

        strategy = dataclasses.replace(self.strategies[-1], stop_early=self.stop_early)
        body = functools.partial(self._one_token, phase.view, phase.levels, strategy)
        return _repeat(body, progress, stop=phase.levels.stop, until=over)

    def _along_tails(self, tails: Tails, progress: _Progress) -> _Progress:
        """Takes as many tokens in each call of the model as are left, or as it is compiled for."""
        varying = self.constraint.end_token is not None
        until = (lambda state: self.constraint._ended(state).all()) if varying else None
        most = min(len(tails.levels), _TOKENS_A_CALL_IF_LENGTHS_VARY if varying else _MOST_TOKENS_A_CALL)
        if self.step_many is not None and most > 1:
            # XLA can miscount a loop that strides from a constant, and run it once when it should not run at all.
            progress = progress._replace(position=lax.optimization_barrier(progress.position))
            for count in [most] if varying else range(most, 1, -1):
                many = functools.partial(self._many_tokens, tails, count)
                progress = _repeat(many, progress, stop=tails.levels.stop - count + 1, until=until)
        one = functools.partial(self._one_token, tails.view, tails.levels, self.strategies[-1])
        return _repeat(one, progress, stop=tails.levels.stop, until=until)

    def _one_token(
        self, view: PackedConstraint, levels: range, strategy: Strategy, progress: _Progress
    ) -> _Progress:
        position = levels.start if len(levels) == 1 else progress.position
        beams = progress.beams
        logits, cache = self._call("step", progress.cache, beams.tokens, position, levels)
        stays = strategy.keeps_order(view, levels, beams.scores.shape[1])

        def extended(view: PackedConstraint) -> Beams:
            return extend(view, beams, logits, self.placing, position, levels, strategy)

        # To choose between the shortcut and the full step, a GPU would have to wait for the host.
        shortcut = None if view._layout.on_gpu else view._boost_shortcut(levels)
        if shortcut is None:
            after = extended(view)
        else:
            is_served = shortcut.serves(beams._state).all()
            after = lax.cond(is_served, lambda: extended(shortcut.view), lambda: extended(view))
        if levels.start < self.constraint.length - 1 and not stays:
            cache = self.reorder(cache, after.parents)
        return _Progress(progress.position + 1, progress.model_calls + 1, after, cache)

    def _many_tokens(self, tails: Tails, count: int, progress: _Progress) -> _Progress:
        position = progress.position
        tokens = tokens_ahead(tails.view, progress.beams, self.placing, position, tails.levels, count)
        logits, cache = self._call("step_many", progress.cache, tokens, position, tails.levels)

        def score(ahead: jax.Array, beams: Beams) -> Beams:
            own = lax.dynamic_index_in_dim(logits, ahead, axis=2, keepdims=False)
            return extend(
                tails.view, beams, own, self.placing, position + ahead, tails.levels, self.strategies[-1]
            )

        beams = lax.fori_loop(jnp.int32(0), jnp.int32(count), score, progress.beams)
        return _Progress(position + count, progress.model_calls + 1, beams, cache)

    def _call(
        self, name: str, cache: Any, tokens: jax.Array, position: Position, levels: range
    ) -> tuple[jax.Array, Any]:
        """Runs `step` or `step_many`, and checks what it returns."""
        output = getattr(self, name)(self.params, cache, tokens, position)
        checks = OutputChecks(
            self.constraint, self.placing, self.needed_codes, self.reorder is reorder_default
        )
        return checks.checked(name, output, tokens, levels)


def unrolled_levels(strategies: tuple[Strategy, ...], stop_early: bool) -> int:
    """The first levels, which are not run in a loop. Loops need beams that come in and go out at the final width."""
    other_widths = [level + 2 for level, each in enumerate(strategies) if each.width != strategies[-1].width]
    # One step before the loops also lets the cache take the types and sharding that `step` gives it.
    return min(len(strategies), max([1 if stop_early else 2, *other_widths]))


def _repeat(
    body: Callable[[_Progress], _Progress],
    progress: _Progress,
    *,
    stop: int,
    until: Callable[[State], jax.Array] | None,
) -> _Progress:
    """Runs `body` while the position is below `stop`, unless the beams' state ends the loop."""

    def unfinished(progress: _Progress) -> jax.Array:
        within = progress.position < stop
        return within if until is None else within & ~until(progress.beams._state)

    def checked(progress: _Progress) -> _Progress:
        after = body(progress)
        check_steady(progress.cache, after.cache)
        return after

    return lax.while_loop(unfinished, checked, progress)
