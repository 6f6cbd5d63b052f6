"""The form in which the search sees every constraint: masks as packed bits, and optional shortcuts."""

import abc
import dataclasses
import functools
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import Layout, check_integer, first_bits, mask_words, single_bit
from static_dist._constraint._interface import Constraint, Position, State, beam_shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Candidates:
    """Each beam's allowed tokens, ascending, as a short list."""

    tokens: jax.Array  # int32 [B, K, C]
    live: jax.Array  # bool [B, K, C]

    def including(self, one: "Candidates") -> "Candidates":
        """These, with the one token of each beam in `one` put in its place, unless it is there already."""
        columns = jnp.arange(self.tokens.shape[-1] + 1, dtype=jnp.int32)[None, None]
        place = jnp.where(self.live & (self.tokens < one.tokens), columns[..., 1:], 0).max(-1, keepdims=True)
        new = one.live & ~(self.live & (self.tokens == one.tokens)).any(-1, keepdims=True)

        def inserted(old: jax.Array, entry: jax.Array) -> jax.Array:
            before = jnp.concatenate([old, entry], -1)
            after = jnp.concatenate([entry, old], -1)
            return jnp.where(columns < place, before, jnp.where(columns == place, entry, after))

        return Candidates(inserted(self.tokens, one.tokens), inserted(self.live, new))


Options = Candidates | jax.Array  # the latter are masks, uint32 [B, K, W]


def first_option(masks: jax.Array, vocab_size: int) -> Candidates:
    """The lowest token that each of `masks` [..., W] allows, as a list of one."""
    allowed = first_bits(masks, vocab_size)
    return Candidates(allowed.argmax(-1, keepdims=True).astype(jnp.int32), allowed.any(-1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes that `Constraint` describes."""

    vocab_size: int
    length: int
    end_token: int | None


@dataclasses.dataclass(frozen=True)
class Phase:
    """One loop of a search, with a `view` of the constraint that holds only what these levels need."""

    view: "PackedConstraint"
    levels: range
    until: Callable[[State], jax.Array] | None = None  # bool []: the loop may end before its last level


@dataclasses.dataclass(frozen=True)
class Tails:
    """How a search ends once every beam is on a tail: a run of tokens with no choice in it."""

    view: "PackedConstraint"  # it does not branch, and serves only beams that have `reached` their tails
    levels: range
    reached: Callable[[State], jax.Array]  # bool [B, K]; dead and finished beams have


@dataclasses.dataclass(frozen=True)
class Shortcut:
    """A cheaper `view` of the constraint, which gives the same step whenever it `serves` every beam."""

    view: "PackedConstraint"
    serves: Callable[[State], jax.Array]  # bool [B, K]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostChoice:
    """The continuations that the host has chosen for some requests, in ID order. Arrays are [B, slots] or [B, 1]."""

    applies: jax.Array  # bool: for the other requests, the rest means nothing
    gave_up: jax.Array  # bool: it chose none, though there may be some
    parents: jax.Array
    codes: jax.Array
    values: jax.Array  # the largest boost that each can reach, 0 with no boost, or -inf for an empty slot


class PackedConstraint(Constraint):
    """The base of the built-in constraints. A user's own is wrapped in one by `check_constraint`.

    Unlike a user's, its state knows whether a beam is dead or finished. A dead beam allows nothing. A finished
    one allows only the end token, or nothing if there is none. `levels` are the positions at which the beams
    may stand.
    """

    # What a subclass must provide.

    @property
    @abc.abstractmethod
    def _sizes(self) -> Sizes: ...

    @property
    @abc.abstractmethod
    def _layout(self) -> Layout: ...

    @abc.abstractmethod
    def _start(self, batch: int, beams: int) -> State: ...

    @abc.abstractmethod
    def _masks(self, state: State, levels: range) -> jax.Array:
        """uint32 [B, K, W]"""

    @abc.abstractmethod
    def _follow(self, state: State, tokens: jax.Array, levels: range) -> State:
        """The state after any `tokens` [B, K]. A forbidden one leaves its beam dead."""

    @abc.abstractmethod
    def _finished(self, state: State) -> jax.Array:
        """bool [B, K]"""

    # Dead beams. These defaults suit a state that is one array [B, K, words], all zeros if dead.

    def _dead(self, state: State) -> jax.Array:
        return (state == 0).all(-1)

    def _keep(self, state: State, live: jax.Array) -> State:
        """The state with every beam dead but the `live` ones."""
        return jnp.where(live[..., None], state, 0)

    # Shortcuts. Each default is right, and overriding it only saves work.

    def _options(self, state: State, levels: range) -> Options:
        """`_masks`, or short lists where those are cheaper."""
        return self._masks(state, levels)

    def _take(self, state: State, tokens: jax.Array, options: Options, levels: range) -> State:
        """`_follow`, for tokens that were chosen from the states' `options`."""
        return self._follow(state, tokens, levels)

    def _settled(self, state: State) -> jax.Array:
        """bool [B, K]: beams with at most one way left to finish."""
        return self._ended(state)

    def _only_option(self, state: State, levels: range) -> Candidates:
        """The one token that each beam allows, if all are settled."""
        return first_option(self._masks(state, levels), self.vocab_size)

    def _branches(self, levels: range) -> bool:
        """Whether a beam can have two continuations. If not, `_options` gives lists of one."""
        return True

    def _phases(self, levels: range) -> list[Phase]:
        """The loops that take the beams to their tails, or to the end if there are none."""
        return [Phase(self, levels)]

    def _tails(self, levels: range) -> Tails | None:
        return None

    # Boosts: a number for each sequence, which beam search adds to its log-probability.

    @property
    def _is_boosted(self) -> bool:
        return False

    def _boost(self, state: State) -> jax.Array:
        """float32 [B, K]: the largest boost that each live beam can still reach."""
        return jnp.zeros(beam_shape(state), jnp.float32)

    def _boost_shortcut(self, levels: range) -> Shortcut | None:
        return None

    def _option_boosts(self, state: State, options: Options, levels: range) -> jax.Array:
        """`_boost` after each of `options`: float32 [B, K, C] for candidates, and [B, K, V or more] for masks.

        It may be anything for a token that is not allowed.
        """
        columns = options.tokens.shape[-1] if isinstance(options, Candidates) else self.vocab_size
        return jnp.zeros((*beam_shape(state), columns), jnp.float32)

    # Requests whose masks allow too much, and whose boosts are 0, since only the host knows the true ones.

    def _host_choice(
        self,
        codes: jax.Array,
        scores: Callable[[], jax.Array],
        position: Position,
        widths: jax.Array,
        slots: int,
    ) -> HostChoice | None:
        """The best `widths` [B] continuations of the beams `codes` [B, K, L], by `scores` [B, K, V] and boosts."""
        return None

    def _with_host_boosts(self, before: State, after: State, values: jax.Array | None) -> State:
        """The state `after` a step, with the `values` that the host chose, or else with those from `before`."""
        return after

    # What only some constraints have.

    @property
    def _batch_size(self) -> int | None:
        """The only batch size that fits, if each request has filters of its own."""
        return None

    @property
    def _has_levels(self) -> bool:
        """False if beams stand at different levels of an index, whose codes are a part of this one's."""
        return True

    def _confirm(self, tokens: jax.Array, lengths: jax.Array) -> jax.Array:
        """bool [B, K]: a last check of finished sequences [B, K, L], for what masks cannot rule out."""
        return jnp.ones(lengths.shape, bool)

    def needed_codes(self) -> int:
        """The codes that a model must have logits for. Any beyond these are never chosen if it has none."""
        return self.vocab_size

    def _placed(self, layout: Layout, put: Callable[[np.ndarray], jax.Array]) -> "PackedConstraint":
        """This constraint with its arrays copied to every device by `put`."""
        raise ValueError(
            "this constraint has been placed already, or is made of others: place those, and then combine them"
        )

    # The public interface, in terms of the above.

    @property
    def length(self) -> int:  # type: ignore[override]
        return self._sizes.length

    @property
    def vocab_size(self) -> int:  # type: ignore[override]
        return self._sizes.vocab_size

    @property
    def end_token(self) -> int | None:  # type: ignore[override]
        return self._sizes.end_token

    def start(self, batch_size: int, beams: int = 1) -> State:
        batch = check_integer("batch_size", batch_size, 1)
        self._check_batch(batch)
        return _start(self, batch, check_integer("beams", beams, 1))

    def mask(self, state: State, *, position: Position | None = None) -> jax.Array:
        return _mask(self, state, levels_at(self, position))

    def advance(self, state: State, tokens: ArrayLike, *, position: Position | None = None) -> State:
        return advance_state(self, state, jnp.asarray(tokens), levels_at(self, position))

    def is_settled(self, state: State) -> jax.Array:
        self._check_state(state)
        return self._settled(state)

    def sequence_masks(self, tokens: ArrayLike) -> jax.Array:
        tokens = jnp.asarray(tokens)
        if tokens.ndim not in (2, 3) or 0 in tokens.shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise ValueError(
                "tokens must be integers [batch, positions] or [batch, samples, positions], "
                f"not {tokens.dtype}{list(tokens.shape)}"
            )
        return _sequence_masks(self, self.start(*tokens.shape[:-1]), tokens.astype(jnp.int32))

    def _ended(self, state: State) -> jax.Array:
        return self._finished(state) | self._dead(state)

    def _end_mask(self, state: State) -> jax.Array:
        """uint32 [B, K, W] that allow the end token alone."""
        assert self.end_token is not None
        ends = jnp.full(beam_shape(state), self.end_token, jnp.int32)
        return single_bit(ends, mask_words(self.vocab_size))

    def _check_batch(self, batch: int) -> None:
        if self._batch_size not in (None, batch):
            raise ValueError(
                f"the constraint is restricted for a batch of {self._batch_size}, not of {batch}"
            )

    def _check_state(self, state: State) -> None:
        leaves = jax.tree.leaves(state)
        if leaves and np.ndim(leaves[0]) >= 2:
            self._check_batch(len(leaves[0]))
            if describe(state) == describe(jax.eval_shape(lambda: self._start(*beam_shape(state)))):
                return
        raise ValueError("state must come from this constraint's start or advance, with axes [batch, beams]")


def describe(state: State) -> object:
    """The type and shape of each of a state's arrays."""
    return jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", state)


def levels_at(constraint: Constraint, position: Position | None) -> range:
    """The levels that a caller's `position` may stand for."""
    if isinstance(position, jax.Array):
        if position.shape != () or not jnp.issubdtype(position.dtype, jnp.integer):
            raise ValueError(
                f"position must be one integer for all beams, not {position.dtype}{list(position.shape)}"
            )
    elif position is not None:
        level = check_integer("position", position, 0, constraint.length - 1)
        return range(level, level + 1)
    return range(constraint.length)


def written(history: jax.Array, codes: jax.Array, position: Position) -> jax.Array:
    """`history` [B, K, L] with `codes` at `position`, one for all or [B, K, 1]."""
    places = lax.broadcasted_iota(jnp.int32, history.shape, 2)
    return jnp.where(places == position, codes[..., None], history)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _start(constraint: PackedConstraint, batch: int, beams: int) -> State:
    return constraint._layout.partition(lambda each: each._start(batch, beams), batch, beams)(constraint)


@functools.partial(jax.jit, static_argnums=2)
def packed_masks(constraint: PackedConstraint, state: State, levels: range) -> jax.Array:
    """uint32 [B, K, W]"""
    constraint._check_state(state)
    masks = functools.partial(type(constraint)._masks, levels=levels)
    return constraint._layout.partition(masks, *beam_shape(state))(constraint, state)


@functools.partial(jax.jit, static_argnums=2)
def _mask(constraint: PackedConstraint, state: State, levels: range) -> jax.Array:
    def allowed(constraint: PackedConstraint, state: State) -> jax.Array:
        return first_bits(constraint._masks(state, levels), constraint.vocab_size)

    constraint._check_state(state)
    return constraint._layout.partition(allowed, *beam_shape(state))(constraint, state)


@functools.partial(jax.jit, static_argnums=3)
def advance_state(constraint: PackedConstraint, state: State, tokens: jax.Array, levels: range) -> State:
    constraint._check_state(state)
    shape = beam_shape(state)
    if tokens.shape != shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be integers {list(shape)}, not {tokens.dtype}{list(tokens.shape)}")
    follow = functools.partial(type(constraint)._follow, levels=levels)
    return constraint._layout.partition(follow, *shape)(constraint, state, tokens.astype(jnp.int32))


@jax.jit
def _sequence_masks(constraint: PackedConstraint, state: State, tokens: jax.Array) -> jax.Array:
    """Walks each sequence once, and then masks all its positions together, as if they were beams."""
    levels = range(min(constraint.length, tokens.shape[-1]))

    def masks(constraint: PackedConstraint, state: State, tokens: jax.Array) -> jax.Array:
        def step(state: State, column: jax.Array) -> tuple[State, State]:
            return constraint._follow(state, column.reshape(beam_shape(state)), levels), state

        _, states = lax.scan(step, state, jnp.moveaxis(tokens, -1, 0))
        as_beams = jax.tree.map(lambda leaf: einops.rearrange(leaf, "p b k ... -> b (k p) ..."), states)
        allowed = first_bits(constraint._masks(as_beams, levels), constraint.vocab_size)
        return allowed.reshape(*tokens.shape, constraint.vocab_size)

    return constraint._layout.partition(masks, *tokens.shape[:2])(constraint, state, tokens)
