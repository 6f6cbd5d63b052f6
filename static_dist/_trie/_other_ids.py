"""Only the host knows which IDs belong to one item. A list asks it at each step, if the index has such items."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import U32, WORD_BITS, mask_words, static
from static_dist._constraint import PackedConstraint, ask_host
from static_dist._index import Contents
from static_dist._rules import PreparedRules, UsedItems
from static_dist._trie.host_tier._registry import Ticket, look_up

_NO_TICKET = Ticket(None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OtherIds:
    """The way to a batch's `UsedItems`."""

    handle: jax.Array  # int32 [2]: the ticket's number, and whether there is anything to ask
    ticket: Ticket = static()

    sharded: ClassVar[bool] = False  # as a `HostSegment`, it is read by each device in its own process

    @classmethod
    def of(
        cls,
        contents: Contents,
        requests: Sequence[PreparedRules],
        has_any: bool,
        put: Callable[[np.ndarray], jax.Array],
    ) -> "OtherIds":
        """A single one of `requests` stands for a whole batch."""
        ticket = Ticket([UsedItems(contents, rules) for rules in requests]) if has_any else _NO_TICKET
        return cls(put(np.array([ticket.number, has_any], np.uint32).view(np.int32)), ticket)

    def ask(
        self, index: PackedConstraint, codes: jax.Array, sizes: jax.Array, may_end: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """`UsedItems.after` the first `sizes` of `codes` [B, K, T], as masks [B, K, W] and flags [B, K]."""
        words = mask_words(index.vocab_size)

        def on_device(_read: object, own: tuple[OtherIds], *columns: jax.Array) -> jax.Array:
            number, has_any = own[0].handle
            shape = jax.ShapeDtypeStruct((len(columns[0]), words + 1), U32)
            message = jnp.column_stack([jnp.full_like(columns[0], number), *columns])
            return lax.cond(
                has_any > 0,
                lambda: ask_host(functools.partial(_answer, words=words), shape, message),
                lambda: jnp.zeros(shape.shape, shape.dtype),
            )

        requests = lax.broadcasted_iota(jnp.int32, sizes.shape, 0)
        answers = index._layout.over_beams(
            on_device, (self,), requests, sizes, may_end.astype(jnp.int32), codes
        )
        return answers[..., :words], answers[..., words] > 0


def _answer(message: np.ndarray, *, words: int) -> np.ndarray:
    requests = look_up(int(message.view(np.uint32)[0, 0]))
    _, owners, sizes, may_end = message[:, :4].T
    answers = np.zeros((len(message), words + 1), np.uint32)
    for request in np.unique(owners).tolist():
        beams = np.flatnonzero(owners == request)
        codes = [message[beam, 4 : 4 + sizes[beam]].tolist() for beam in beams]
        found = requests[request % len(requests)].after(codes, may_end[beams])
        for beam, (used_up, leaves_none) in zip(beams, found, strict=True):
            for code in used_up:
                answers[beam, code // WORD_BITS] |= 1 << code % WORD_BITS
            answers[beam, words] = leaves_none
    return answers
