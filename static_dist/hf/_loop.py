"""The search as a Python loop, since a PyTorch model cannot run inside a compiled one.

It takes the same steps as `static_dist._search`'s loop, so the two give the same results. Which steps
a search reaches depends on its prompts and rules. It compiles them all, so that no later search of its shape waits.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from static_dist._constraint import PackedConstraint, Phase, Tails
from static_dist._search import (
    Beams,
    SearchResult,
    Strategy,
    extend,
    spell_out,
    tokens_ahead,
    unrolled_levels,
)
from static_dist.hf._runner import Runner

_MOST_TOKENS_A_CALL = 16
_TOKENS_A_CALL_IF_LENGTHS_VARY = 4  # tokens past the end of the longest tail are wasted

_spell_out = jax.jit(spell_out, static_argnums=3)
_tokens_ahead = jax.jit(tokens_ahead, static_argnums=(4, 5))


@functools.partial(jax.jit, static_argnums=(0, 2))
def _start(strategy: Strategy, constraint: PackedConstraint, batch: int, settings: jax.Array | None) -> Beams:
    return strategy.start(constraint, batch, settings)


@functools.partial(jax.jit, static_argnums=0)
def _finish(strategy: Strategy, constraint: PackedConstraint, beams: Beams) -> SearchResult:
    return strategy.finish(constraint, beams)


class PythonSearch:
    """One search, with one of `strategies` for each level."""

    def __init__(
        self,
        runner: Runner,
        constraint: PackedConstraint,
        strategies: tuple[Strategy, ...],
        *,
        stop_early: bool,
        settings: jax.Array | None,
    ):
        self._runner = runner
        self._constraint = constraint
        self._strategies = strategies
        self._stop_early = stop_early
        self._beams = _start(strategies[0], constraint, len(runner.first_logits), settings)
        self._position = 0

    def run(self) -> SearchResult:
        constraint = self._constraint
        self._extend(constraint, range(1), self._strategies[0], self._runner.first_logits)
        rest = range(unrolled_levels(self._strategies, self._stop_early), constraint.length)
        for level in range(1, rest.start):
            self._one_token(constraint, range(level, level + 1), self._strategies[level])
        if rest:
            self._loop_over(rest)
        result = _finish(self._strategies[-1], constraint, self._beams)
        return dataclasses.replace(result, model_calls=jnp.int32(self._runner.calls))

    def _loop_over(self, levels: range) -> None:
        constraint = self._constraint
        tails = constraint._tails(levels)
        strategy = dataclasses.replace(self._strategies[-1], stop_early=self._stop_early)
        for phase in constraint._phases(levels):
            self._compile_extend(phase.view, phase.levels, strategy)
            while not self._is_over(phase, tails) and self._position < phase.levels.stop:
                self._one_token(phase.view, phase.levels, strategy)
        if self._stop_early:
            self._beams = _spell_out(constraint, self._beams, np.int32(self._position), levels)
        elif tails:
            self._along_tails(tails)

    def _is_over(self, phase: Phase, tails: Tails | None) -> bool:
        state = self._beams._state
        if self._stop_early:
            no_choice_left = self._constraint._settled(state)
        else:
            no_choice_left = tails.reached(state) if tails else self._constraint._ended(state)
        ends_early = phase.until is not None and bool(phase.until(state))
        return bool(no_choice_left.all()) or ends_early

    def _along_tails(self, tails: Tails) -> None:
        """Beams on tails have no choice, so the model scores several of their tokens in one call."""
        varying = self._constraint.end_token is not None
        most = _TOKENS_A_CALL_IF_LENGTHS_VARY if varying else _MOST_TOKENS_A_CALL
        most = min(most, len(tails.levels))

        def arguments() -> tuple[object, ...]:
            return tails.view, self._beams, self._runner.layout, np.int32(self._position), tails.levels, most

        _tokens_ahead.lower(*arguments()).compile()
        self._compile_extend(tails.view, tails.levels, self._strategies[-1])
        while not (varying and self._constraint._ended(self._beams._state).all()):
            if self._position >= tails.levels.stop:
                break
            count = min(most, tails.levels.stop - self._position, self._runner.most_tokens())
            logits = self._runner.step(
                self._beams.parents, np.asarray(_tokens_ahead(*arguments()))[..., :count]
            )
            for ahead in range(count):
                self._extend(tails.view, tails.levels, self._strategies[-1], logits[:, :, ahead])

    def _one_token(self, view: PackedConstraint, levels: range, strategy: Strategy) -> None:
        logits = self._runner.step(self._beams.parents, np.asarray(self._beams.tokens)[..., None])
        self._extend(view, levels, strategy, logits[:, :, 0])

    def _compile_extend(self, view: PackedConstraint, levels: range, strategy: Strategy) -> None:
        first = self._runner.first_logits
        logits = np.broadcast_to(first, (*self._beams.scores.shape, first.shape[-1]))
        extend.lower(view, self._beams, logits, self._runner.layout, np.int32(0), levels, strategy).compile()

    def _extend(self, view: PackedConstraint, levels: range, strategy: Strategy, logits: np.ndarray) -> None:
        position = np.int32(self._position)
        self._beams = extend(view, self._beams, logits, self._runner.layout, position, levels, strategy)
        self._position += 1
