"""Has the host choose the beams of the requests whose filters are deferred, by a callback for each step of each."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import Layout, static
from static_dist._constraint import HostChoice, Position, ask_host
from static_dist._rules import Descent, PreparedRules
from static_dist._trie.host_tier._registry import Ticket, look_up

_CHOSEN = 1
_GAVE_UP = 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeferredFilters:
    """The way to a batch's `Descent`s. It serves one search."""

    handles: jax.Array  # int32 [B, 2]: the ticket's number, and 1 + the request's; 0 if it is not deferred
    ticket: Ticket = static()

    @classmethod
    def of(
        cls, requests: Sequence[PreparedRules], put: Callable[[np.ndarray], jax.Array]
    ) -> "DeferredFilters":
        descents = {row: Descent(each.deferred) for row, each in enumerate(requests, 1) if each.deferred}
        ticket = Ticket(descents)
        handles = np.zeros((len(requests), 2), np.uint32)
        for row in descents:
            handles[row - 1] = ticket.number, row
        return cls(put(handles.view(np.int32)), ticket)

    @property
    def is_deferred(self) -> jax.Array:
        """bool [B, 1]"""
        return self.handles[:, 1:] > 0

    def choose(
        self,
        layout: Layout,
        codes: jax.Array,
        scores: Callable[[], jax.Array],
        position: Position,
        widths: jax.Array,
        slots: int,
    ) -> HostChoice:
        """See `PackedConstraint._host_choice`."""
        batch, beams, length = codes.shape
        shape = jax.ShapeDtypeStruct((slots, 4), jnp.int32)
        answer = functools.partial(_answer, beams=beams, length=length, slots=slots)

        def for_one(arrays: tuple[jax.Array, ...]) -> jax.Array:
            def ask() -> jax.Array:
                return ask_host(
                    answer, shape, jnp.concatenate([array.ravel().view(jnp.int32) for array in arrays])
                )

            return lax.cond(arrays[0][1] > 0, ask, lambda: jnp.zeros(shape.shape, shape.dtype))

        def for_all() -> jax.Array:
            heads = jnp.column_stack([self.handles, jnp.full(batch, position, jnp.int32), widths])
            return layout.once_a_request(lambda *arrays: lax.map(for_one, arrays), heads, codes, scores())

        answers = lax.cond(
            self.is_deferred.any(), for_all, lambda: jnp.zeros((batch, *shape.shape), shape.dtype)
        )
        state, parents, chosen, values = jnp.unstack(answers, axis=-1)
        return HostChoice(
            applies=self.is_deferred,
            gave_up=state == _GAVE_UP,
            parents=parents,
            codes=chosen,
            values=jnp.where(state == _CHOSEN, values.view(jnp.float32), -jnp.inf),
        )


def _answer(message: np.ndarray, *, beams: int, length: int, slots: int) -> np.ndarray:
    """int32 [slots, 4]: whether a slot is used, and its parent, its code and the bits of its value."""
    head, codes, scores = np.split(message, [4, 4 + beams * length])
    number, row, position, width = head.view(np.uint32).tolist()
    prefixes = codes.reshape(beams, length)[:, :position]
    answer = np.zeros((slots, 4), np.int32)
    try:
        chosen = look_up(number)[row].choose(
            prefixes, scores.view(np.float32).reshape(beams, -1), min(width, slots)
        )
    except ValueError:  # which must not fail the other requests of the batch
        answer[:, 0] = _GAVE_UP
        return answer
    parents, chosen_codes, values = chosen
    answer[: len(values)] = np.column_stack(
        [np.full(len(values), _CHOSEN), parents, chosen_codes, values.view(np.int32)]
    )
    return answer
