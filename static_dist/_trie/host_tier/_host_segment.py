"""A `Segment` whose arrays are on the host. Each device asks its own process, so no exchange is needed."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._base import U32, static
from static_dist._constraint import ask_host
from static_dist._index import Coding, Outline
from static_dist._trie import _links
from static_dist._trie.host_tier._registry import Ticket, look_up
from static_dist._trie.host_tier._rows import HostRows, RowReader


@dataclasses.dataclass(frozen=True)
class HostPart:
    """Consecutive levels, all dense or none, or the pool of long tails with the levels that may read it."""

    levels: range
    is_pool: bool = False

    def addresses(self, outline: Outline) -> tuple[int, int]:
        """The first, and the one after the last."""
        if self.is_pool:
            return outline.origin, outline.origin + outline.pool_tokens
        start = outline.origin + outline.slots(range(self.levels.start))
        return start, start + outline.slots(self.levels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostSegment:
    handle: (
        jax.Array
    )  # uint32 [3, 2]: the ticket's number and the part's two addresses, as low and high words
    part: HostPart = static()
    ticket: Ticket = static()

    sharded: ClassVar[bool] = False

    @property
    def levels(self) -> range:
        return self.part.levels

    @property
    def is_pool(self) -> bool:
        return self.part.is_pool

    def ask(
        self,
        kernel: Callable[..., jax.Array],
        queries: Mapping[str, jax.Array],
        coding: Coding,
        **settings: Any,
    ) -> jax.Array:
        """What `kernel` of `_vntk` would answer, by one callback, or by none if no link leads here."""
        links = queries["links"]
        names = [name for name in queries if name != "links"]
        level = self.levels.start
        shape = _answer_shape(kernel.__name__, queries, coding, settings)

        def answer(words: np.ndarray) -> np.ndarray:
            beams = np.flatnonzero(words[:, 1])  # a link's high word is 0 only if it is dead
            own = {name: words[beams, 3 + column].view(np.int32) for column, name in enumerate(names)}
            reader = RowReader(look_up(int(words[0, 2])), level, coding)
            answers = np.zeros(shape.shape, shape.dtype)
            read = getattr(reader, kernel.__name__)
            answers[beams] = read(words[beams, :2].view(np.uint64)[:, 0], **own, **settings)
            return answers

        owned = self._owns(links)
        number = jnp.broadcast_to(self.handle[0, 0], len(links))
        columns = [jnp.where(owned[:, None], links, 0), number, *(queries[name].view(U32) for name in names)]
        return lax.cond(
            owned.any(),
            lambda message: ask_host(answer, shape, message),
            lambda message: jnp.zeros(shape.shape, shape.dtype),
            jnp.column_stack(columns),
        )

    def _owns(self, links: jax.Array) -> jax.Array:
        low, high = _links.address(links)

        def reaches(bound: jax.Array) -> jax.Array:
            return (high > bound[1]) | ((high == bound[1]) & (low >= bound[0]))

        right_kind = _links.is_pooled(links) if self.is_pool else _links.is_row(links)
        return right_kind & reaches(self.handle[1]) & ~reaches(self.handle[2])


def host_segments(
    parts: tuple[HostPart, ...], rows: HostRows, put: Callable[[np.ndarray], jax.Array]
) -> tuple[HostSegment, ...]:
    """The segments that read these parts of `rows`. `put` copies an array to every device."""
    if not parts:
        return ()
    ticket = Ticket(rows)
    outline = rows.edited.trie.outline
    handles = (np.array([ticket.number, *part.addresses(outline)], np.uint64) for part in parts)
    return tuple(
        HostSegment(put(handle[:, None].view(np.uint32)), part, ticket)
        for handle, part in zip(handles, parts, strict=True)
    )


def _answer_shape(
    kernel: str, queries: Mapping[str, jax.Array], coding: Coding, settings: Mapping[str, Any]
) -> jax.ShapeDtypeStruct:
    beams = len(queries["links"])
    if kernel == "read_pool":
        return jax.ShapeDtypeStruct((beams,), jnp.int32)
    if kernel == "read_boosts":
        columns = settings["kinds"].most_edges(coding)
    elif kernel == "read_rows":
        columns = settings["kinds"].token_words(coding)
        if "subset_bits" in queries or "filter_slots" in queries:
            columns += settings["kinds"].edge_bit_words(coding)
    else:
        columns = 2 + settings.get("with_rank", False) + ("boost_slots" in queries)
    return jax.ShapeDtypeStruct((beams, columns), U32)
