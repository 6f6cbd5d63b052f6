"""One ID after another from an index, with no item twice and no dead end.

A beam remembers the last place in each ID at which it had a choice. Below the token that it took there, that ID was
the only one left, so from then on the token is struck out after the same prefix. The index's own masks say what the
choices are, so this holds under any rules and pending changes.
"""

import abc
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from static_dist._base import U32, Layout, mask_words, pack_bits, static
from static_dist._constraint import PackedConstraint, choose_state, first_option, written
from static_dist._index import ItemId, nested
from static_dist._rules import ItemRow, PreparedRules
from static_dist._trie import IndexConstraint, OtherIds


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class IdsSoFar:
    """The IDs that each beam has written, and the one that it is in. T is the room for their codes."""

    links: jax.Array  # the index's state
    allowed: jax.Array  # uint32 [B, K, W]: the codes that may come next
    depth: jax.Array  # int32 [B, K]: the codes of this ID
    size: jax.Array  # int32 [B, K]: the codes of all
    fork: jax.Array  # int32 [B, K]: the place in `codes` of this ID's last choice, or -1
    takes_the_rest: jax.Array  # bool [B, K]: all other IDs that are left belong to this one's items
    codes: jax.Array  # int32 [B, K, T], with any end tokens
    begins: jax.Array  # bool [B, K, T]: the first code of each whole ID
    closed: jax.Array  # bool [B, K, T]: the code that each whole ID has used up
    beside: jax.Array  # bool [B, K, T]: the next code of each whole ID that begins as this one does


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DistinctIds:
    index: IndexConstraint
    other_ids: OtherIds | None  # None if no item can have two IDs
    room: int = static()  # for a beam's codes; 0 if items may repeat

    @classmethod
    def of(cls, index: IndexConstraint, room: int) -> "DistinctIds":
        return cls(index, index.other_ids() if room else None, room)

    def start(self, batch: int, beams: int) -> IdsSoFar:
        return self._with_masks(self._empty(batch, beams))

    def step(
        self, state: IdsSoFar, codes: jax.Array, moves: jax.Array, forgets: jax.Array | None = None
    ) -> IdsSoFar:
        """The beams that `moves` [B, K] names take `codes`, which must be allowed. After a whole ID, the next begins.

        Those that `forgets` names then start afresh, with every item allowed again.
        """
        empty = self._empty(*moves.shape)
        links = self.index._follow(self.index._keep(state.links, moves), codes, range(self.index.length))
        fork = jnp.where(_has_choice(state), state.size, state.fork)
        going = dataclasses.replace(
            state,
            links=links,
            depth=state.depth + 1,
            size=state.size + 1,
            fork=fork,
            codes=written(state.codes, codes, state.size[..., None]),
            beside=jnp.roll(state.beside & (state.codes == codes[..., None]), 1, -1),
        )
        first = state.size - state.depth
        begins = written(state.begins, moves, first[..., None])
        closed = written(state.closed, moves, jnp.maximum(fork, first)[..., None])
        whole = dataclasses.replace(
            empty, size=going.size, codes=going.codes, begins=begins, closed=closed, beside=begins
        )
        after = choose_state(moves, choose_state(self.index._finished(links), whole, going), state)
        return self._with_masks(after if forgets is None else choose_state(forgets, empty, after))

    def may_end(self, state: IdsSoFar) -> jax.Array:
        """bool [B, K], where lengths vary: only the end token is missing from an ID."""
        return (state.allowed & self.index._end_mask(state.links)).any(-1)

    def leaves_more(self, state: IdsSoFar) -> jax.Array:
        """bool [B, K], for beams that `may_end`: some item will be left after that."""
        return ((state.fork >= 0) | _has_choice(state)) & ~state.takes_the_rest

    def count(self, batch: int, most: int) -> jax.Array:
        """int32 [B, 1]: how many IDs each request can write, up to `most`. It writes them, the lowest first."""

        def going(progress: tuple[IdsSoFar, jax.Array]) -> jax.Array:
            return progress[0].allowed.any(-1) & (progress[1] < most)

        def step(progress: tuple[IdsSoFar, jax.Array]) -> tuple[IdsSoFar, jax.Array]:
            state, count = progress
            moves = going(progress)
            after = counter.step(
                state, first_option(state.allowed, self.index.vocab_size).tokens[..., 0], moves
            )
            return after, jnp.where(moves & (after.depth == 0), count + 1, count)

        counter = dataclasses.replace(self, room=most * self.index.length)
        start = counter.start(batch, 1)
        return lax.while_loop(lambda progress: going(progress).any(), step, (start, start.size))[1]

    def _empty(self, batch: int, beams: int) -> IdsSoFar:
        zeros = jnp.zeros((batch, beams), jnp.int32)
        nowhere = jnp.zeros((batch, beams, max(1, self.room)), bool)
        return IdsSoFar(
            links=self.index._start(batch, beams),
            allowed=jnp.zeros((batch, beams, mask_words(self.index.vocab_size)), U32),
            depth=zeros,
            size=zeros,
            fork=zeros - 1,
            takes_the_rest=zeros.astype(bool),
            codes=nowhere.astype(jnp.int32),
            begins=nowhere,
            closed=nowhere,
            beside=nowhere,
        )

    def _with_masks(self, state: IdsSoFar) -> IdsSoFar:
        allowed = self.index._masks(state.links, range(self.index.length))
        if self.room:
            codes, struck = (
                einops.rearrange(each, "b k t -> (b k) t")
                for each in (state.codes, state.beside & state.closed)
            )
            allowed &= ~pack_bits(codes, struck, allowed.shape[-1]).reshape(allowed.shape)
        state = dataclasses.replace(state, allowed=allowed)
        if self.other_ids is None:
            return state
        may_end = (
            jnp.zeros_like(state.takes_the_rest) if self.index.end_token is None else self.may_end(state)
        )
        used_up, takes_the_rest = self.other_ids.ask(self.index, state.codes, state.size, may_end)
        return dataclasses.replace(state, allowed=allowed & ~used_up, takes_the_rest=takes_the_rest)


def _has_choice(state: IdsSoFar) -> jax.Array:
    return lax.population_count(state.allowed).sum(-1, dtype=U32) > 1


def check_catalog(name: str, index: object) -> IndexConstraint:
    if not isinstance(index, IndexConstraint):
        raise ValueError(
            f"{name} must be an index from sharding.place, restricted or not, and not {type(index).__name__}"
        )
    if index._is_boosted:
        raise ValueError("a boost cannot go with several items in one output; restrict without boost")
    return index


class WrittenId(NamedTuple):
    codes: list[int]  # without an end token
    continues: (
        bool  # whether its items must differ from those of the ID before it, and of those that that continues
    )


class NamedId(NamedTuple):
    codes: list[int]
    rows: list[ItemRow]  # of the items that it adds to its list


@dataclasses.dataclass(frozen=True)
class ManyItems(PackedConstraint):
    """A constraint over the model's tokens, whose outputs name items of an index."""

    _ids: DistinctIds

    def over(self, index: IndexConstraint) -> Self:
        """The same under other rules, with nothing checked or compiled again.

        Args:
          index: what `restrict` returns for the index that this was made from.
        """
        if check_catalog("index", index).index is not self._ids.index.index:
            raise ValueError(
                "over takes the same index under other rules; after an update, make the constraint again"
            )
        return dataclasses.replace(self, _ids=DistinctIds.of(index, self._ids.room))

    def items(self, tokens: ArrayLike) -> list[Any]:
        """For each output, the item ids of each ID in it, in the order written. Only allowed items are given.

        Args:
          tokens: outputs [batch, ..., length], such as `result.tokens`. One that is not valid has no IDs.
        """
        tokens = np.asarray(tokens)
        requests = self._ids.index._on_host().requests or (PreparedRules(),) * len(np.atleast_1d(tokens))
        if tokens.ndim < 2 or len(tokens) != len(requests) or tokens.dtype.kind not in "iu":
            raise ValueError(
                f"tokens must be integers [batch={len(requests)}, ..., length], not {tokens.dtype}{list(tokens.shape)}"
            )
        found: list[Any] = [
            [[row.item for row in rows] for _, rows in output]
            for rules, outputs in zip(requests, tokens, strict=True)
            for output in self.named(outputs.reshape(-1, tokens.shape[-1]), rules)
        ]
        return nested(found, tokens.shape[:-1])

    def named(self, outputs: np.ndarray, rules: PreparedRules) -> list[list[NamedId]]:
        """For each of one request's `outputs` [count, length], the IDs in it."""
        index = self._ids.index
        written_ids = [self._split(self._before_end(output)) for output in outputs]
        padded = [
            (each.codes + [index.end_token] * index.length)[: index.length]
            for own in written_ids
            for each in own
        ]
        found = iter(index.allowed_rows([rules], np.array([padded])) if padded else ())
        named: list[list[NamedId]] = []
        for own in written_ids:
            named.append([])
            used: set[ItemId] = set()
            for codes, continues in own:
                used = used if continues else set()
                if rows := [row for row in next(found) if row.item not in used]:
                    named[-1].append(NamedId(codes, rows))
                    used.update(row.item for row in rows)
        return named

    def _before_end(self, output: np.ndarray) -> list[int]:
        return list(itertools.takewhile(lambda token: 0 <= token != self.end_token, output.tolist()))

    @abc.abstractmethod
    def _split(self, tokens: Sequence[int]) -> list[WrittenId]:
        """The IDs in one output, which has no end token."""

    @property
    def _layout(self) -> Layout:
        return self._ids.index._layout

    @property
    def _batch_size(self) -> int | None:
        return self._ids.index._batch_size
