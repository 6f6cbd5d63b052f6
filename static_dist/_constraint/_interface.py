"""The public interface of a constraint: three sizes and three pure steps."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

Position = int | jax.Array  # how many tokens the beams have taken
State = Any  # a pytree of [batch, beams, ...] arrays


class Constraint(abc.ABC):
    """The sequences that a search may give.

    To write your own, give a subclass the three sizes below and the methods `start`, `mask` and `advance`. Make
    it a pytree, with `jax.tree_util.register_dataclass`, so that new values in its arrays compile nothing.

    A state is any pytree of [batch, beams, ...] arrays. In your own loop, reorder it as you do a cache.

    Attributes:
      length: the tokens in a sequence; with an end token, the most that there can be, that token included.
      vocab_size: the codes at each position.
      end_token: the code that ends and pads sequences of varying length, or None if all have one length.
    """

    length: int
    vocab_size: int
    end_token: int | None

    @abc.abstractmethod
    def start(self, batch_size: int, beams: int = 1) -> State:
        """The state of beams that have no token yet."""

    @abc.abstractmethod
    def mask(self, state: State, *, position: Position | None = None) -> jax.Array:
        """bool [batch, beams, vocab_size]: the codes that each beam may take next.

        Args:
          state: from `start` or `advance`.
          position: how many tokens the beams have taken. The library always passes it to your subclass, as an
            int or a traced scalar. Built-in constraints do without it, but read less when it is an int.
        """

    @abc.abstractmethod
    def advance(self, state: State, tokens: ArrayLike, *, position: Position | None = None) -> State:
        """The state after `tokens`, which are codes [batch, beams], in the shapes and types that it had."""

    def is_settled(self, state: State) -> jax.Array:
        """bool [batch, beams]: beams that are known to have at most one way left to finish.

        Overriding this is optional. Once every beam is settled, a search stops choosing and reordering, and
        `stop_early` and `step_many` save calls of the model. By default no beam is known to be.
        """
        return jnp.zeros(beam_shape(state), bool)

    def sequence_masks(self, tokens: ArrayLike) -> jax.Array:
        """bool [..., positions, vocab_size]: the codes that are allowed at each position of `tokens`.

        For a loss that is normalized over the allowed codes. After a forbidden code, nothing is allowed.

        Args:
          tokens: codes [batch, positions], or [batch, samples, positions] for several sequences a request.
        """
        return adapted(self).sequence_masks(tokens)


@functools.singledispatch
def adapted(constraint: object) -> Any:
    """A user's constraint as a built-in one. The wrapper extends `Constraint`, so it registers here."""
    raise ValueError(
        "constraint must come from sharding.place(index) or static_dist.grammar, or be a Constraint of your "
        f"own, not be {type(constraint).__name__}"
    )


def beam_shape(state: State) -> tuple[int, int]:
    """A state's batch and beams."""
    batch, beams = jax.tree.leaves(state)[0].shape[:2]
    return batch, beams


def choose_state(condition: jax.Array, chosen: State, otherwise: State) -> State:
    """`chosen` for the beams where `condition` [B, K] holds."""

    def choose(one: jax.Array, other: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(condition, range(2, one.ndim)), one, other)

    return jax.tree.map(choose, chosen, otherwise)
