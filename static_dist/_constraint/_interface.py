"""What every kind of constraint offers: three pure steps for users, and the few hooks that the search needs."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import Layout, check_integer, first_bits, mask_words, single_bit
from static_dist._constraint._options import Options

Position = int | jax.Array


@dataclasses.dataclass(frozen=True)
class Form:
    """A constraint's sizes, and where its work runs."""

    vocab_size: int
    length: int
    end_token: int | None
    state_words: int  # a state is uint32 [B, K, state_words], and all zeros if nothing is allowed
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Phase:
    """One loop of a search. It ends after `levels`, or once `done(state)` holds."""

    view: "Constraint"
    levels: range
    done: Callable[[jax.Array], jax.Array] | None


class Constraint(abc.ABC):
    """The sequences that a search may give. It is a pytree: pass it to `jax.jit` as an argument.

    A state is a pytree of [batch, beams, ...] arrays whose meaning is private. Reorder it as you do a cache.
    `position` is how many tokens the beams have taken. It is optional, but as a Python int it lets the kernel
    read no more than that level needs.
    """

    @property
    def length(self) -> int:
        """Tokens in a sequence; with an end token, the most that there can be, that token included."""
        return self._form.length

    @property
    def vocab_size(self) -> int:
        return self._form.vocab_size

    @property
    def end_token(self) -> int | None:
        """The token that ends and pads sequences of varying length, or None if all have one length."""
        return self._form.end_token

    def start(self, batch_size: int, beams: int = 1) -> Any:
        """The state of beams that have no token yet."""
        shape = check_integer("batch_size", batch_size, 1), check_integer("beams", beams, 1)
        self._check_batch(batch_size)
        return _start(self, shape)

    def mask(self, state: Any, *, position: Position | None = None) -> jax.Array:
        """bool [batch, beams, vocab_size]: the codes that each beam may take next.

        A beam that is whole allows only the end token, or nothing if there is none.
        """
        return _mask(self, self._checked(state), self._levels(position))

    def advance(self, state: Any, tokens: Any, *, position: Position | None = None) -> Any:
        """The state after `tokens`, codes [batch, beams]. A beam given a forbidden code allows nothing more."""
        tokens, shape = jnp.asarray(tokens), self._checked(state).shape[:2]
        if tokens.shape != shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(f"tokens must be integers {list(shape)}, not {tokens.dtype}{list(tokens.shape)}")
        return advance_state(self, state, tokens.astype(jnp.int32), self._levels(position))

    def sequence_masks(self, tokens: Any) -> jax.Array:
        """bool [batch, positions, vocab_size]: the codes allowed at each position of `tokens` [batch, positions].

        For a loss that is normalized over the allowed codes. After a forbidden code, nothing is allowed.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or 0 in tokens.shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                f"tokens must be integers [batch, positions], not {tokens.dtype}{list(tokens.shape)}"
            )
        return _sequence_masks(self, self.start(len(tokens)), tokens.astype(jnp.int32))

    # The hooks. `levels` are the positions at which the beams may stand.

    @property
    @abc.abstractmethod
    def _form(self) -> Form: ...

    @abc.abstractmethod
    def _root(self) -> jax.Array:
        """uint32 [state_words]"""

    @abc.abstractmethod
    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        """uint32 [B, K, W]"""

    @abc.abstractmethod
    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array: ...

    @abc.abstractmethod
    def _finished(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that are whole."""

    def _options(self, state: jax.Array, levels: range) -> Options:
        return self._masks(state, levels)

    def _take(self, state: jax.Array, tokens: jax.Array, options: Options, levels: range) -> jax.Array:
        """`_follow`, for tokens that were chosen from the states' `options`."""
        return self._follow(state, tokens, levels)

    def _end_mask(self, state: jax.Array) -> jax.Array:
        """uint32 [B, K, W] that allow the end token alone."""
        assert self.end_token is not None
        ends = jnp.full(state.shape[:2], self.end_token, jnp.int32)
        return single_bit(ends, mask_words(self.vocab_size))

    def _over(self, state: jax.Array) -> jax.Array:
        return self._finished(state) | (state == 0).all(-1)

    def _all_over(self, state: jax.Array) -> jax.Array:
        return self._over(state).all()

    def _lone(self, state: jax.Array) -> jax.Array:
        """bool [B, K]: beams that `_spell_out` can complete."""
        return self._over(state)

    def _spell_out(
        self, codes: jax.Array, state: jax.Array, position: jax.Array, levels: range
    ) -> tuple[jax.Array, jax.Array]:
        return codes, state

    def _branches(self, levels: range) -> bool:
        """Whether a beam can have two continuations."""
        return True

    def _phases(self, levels: range, stop_early: bool) -> list[Phase]:
        return [Phase(self, levels, self._all_over)]

    @property
    def _requests(self) -> int | None:
        """The batch size, if each request has rules of its own."""
        return None

    def _copied_to(self, layout: Layout, put: Callable[[np.ndarray], jax.Array]) -> "Constraint":
        raise ValueError("place takes an index or a grammar; this constraint has been placed already")

    @property
    def _layout(self) -> Layout:
        return self._form.layout

    def _check_batch(self, batch: int) -> None:
        if self._requests not in (None, batch):
            raise ValueError(f"the constraint is restricted for a batch of {self._requests}, not of {batch}")

    def _checked(self, state: Any) -> jax.Array:
        if np.shape(state)[2:] != (self._form.state_words,) or state.dtype != jnp.uint32:
            raise ValueError(
                "state must come from this constraint's start or advance, with axes [batch, beams]"
            )
        self._check_batch(len(state))
        return state

    def _levels(self, position: Position | None) -> range:
        if position is None or isinstance(position, jax.Array):
            return range(self.length)
        position = check_integer("position", position, 0, self.length - 1)
        return range(position, position + 1)


def check_constraint(constraint: Any) -> Constraint:
    if not isinstance(constraint, Constraint):
        raise ValueError(
            "constraint must come from sharding.place(index) or static_dist.grammar, "
            f"not be {type(constraint).__name__}"
        )
    return constraint


def written(history: jax.Array, codes: jax.Array, position: Position) -> jax.Array:
    """`history` [B, K, L] with `codes` at `position`, one for all or [B, K, 1]."""
    places = lax.broadcasted_iota(jnp.int32, history.shape, 2)
    return jnp.where(places == position, codes[..., None], history)


@functools.partial(jax.jit, static_argnums=1)
def _start(constraint: Constraint, shape: tuple[int, int]) -> jax.Array:
    def at_root(constraint: Constraint) -> jax.Array:
        return jnp.broadcast_to(constraint._root(), (*shape, constraint._form.state_words))

    return constraint._layout.partition(at_root, *shape)(constraint)


@functools.partial(jax.jit, static_argnums=2)
def _mask(constraint: Constraint, state: jax.Array, levels: range) -> jax.Array:
    def allowed(constraint: Constraint, state: jax.Array) -> jax.Array:
        return first_bits(constraint._masks(state, levels), constraint.vocab_size)

    return constraint._layout.partition(allowed, *state.shape[:2])(constraint, state)


@functools.partial(jax.jit, static_argnums=3)
def advance_state(constraint: Constraint, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
    follow = functools.partial(type(constraint)._follow, levels=levels)
    return constraint._layout.partition(follow, *tokens.shape)(constraint, state, tokens)


@jax.jit
def _sequence_masks(constraint: Constraint, state: jax.Array, tokens: jax.Array) -> jax.Array:
    """Walks each sequence once, and then masks all its positions together, as if they were beams."""
    levels = range(min(constraint.length, tokens.shape[1]))

    def walk(constraint: Constraint, state: jax.Array, tokens: jax.Array) -> jax.Array:
        def step(state: jax.Array, column: jax.Array) -> tuple[jax.Array, jax.Array]:
            return constraint._follow(state, column[:, None], levels), state[:, 0]

        return lax.scan(step, state, tokens.T)[1].swapaxes(0, 1)

    return _mask(
        constraint, constraint._layout.partition(walk, *tokens.shape)(constraint, state, tokens), levels
    )
