"""A schema's automaton and an index, side by side.

A name is an opening quote that ends a token, the index's own tokens, and a token that begins with the closing quote.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from static_dist._base import U32, WORD_BITS, bit_at, pack_flags
from static_dist._catalog import Reading
from static_dist._constraint import Sizes, choose_state
from static_dist._index import Index
from static_dist._lists import DistinctIds, IdsSoFar, ManyItems, WrittenId
from static_dist._trie import IndexConstraint
from static_dist.grammar._names._escapes import EscapeTable, escapes_of
from static_dist.grammar._names._schema import NameTable, SchemaWithNames
from static_dist.grammar._regular._automaton import DEAD, FINISHED, NEVER, ROOT


@dataclasses.dataclass(frozen=True)
class CatalogSchema:
    """A compiled schema, for any index of this tokenizer's texts."""

    schema: SchemaWithNames
    max_length: int

    @property
    def unwritable(self) -> tuple[int, ...]:
        """The tokens that no name may hold."""
        return escapes_of(self.schema.tokenizer).unwritable

    def length(self, index: Index) -> int:
        """Beyond its budget, an output has room for the longest name."""
        return self._budget + index.length

    @property
    def _budget(self) -> int:
        return self.max_length + self.schema.kept + 1

    def over(self, index: IndexConstraint) -> "CatalogGrammar":
        tokenizer = self.schema.tokenizer
        length = self.length(index.index)
        return CatalogGrammar(
            DistinctIds.of(index, length if self.schema.has_unique_items else 0),
            _table=self.schema.table,
            _escapes=escapes_of(tokenizer).table,
            _grammar_sizes=Sizes(tokenizer.vocab_size, length, tokenizer.end_token),
            _budget=self._budget,
            _leasts=self.schema.leasts,
            _schema=self.schema,
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _State:
    """Arrays are [B, K], unless they say otherwise."""

    automaton: jax.Array
    taken: jax.Array
    supply: jax.Array  # as in `NameTable`
    in_name: jax.Array  # bool: the string so far is the start of an allowed name
    escape_depth: jax.Array  # the tokens so far of an escape, or 0
    escapes: jax.Array  # bool [B, K, E]: those that begin with these tokens
    ids: IdsSoFar


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["_ids", "_table", "_escapes"],
    meta_fields=["_grammar_sizes", "_budget", "_leasts"],
    drop_fields=["_schema"],
)
@dataclasses.dataclass(frozen=True, kw_only=True)
class CatalogGrammar(ManyItems):
    """Made by `from_json_schema`, with a `catalog`."""

    _table: NameTable
    _escapes: EscapeTable
    _grammar_sizes: Sizes
    _budget: int  # past it, only the shortest way to finish is allowed
    _leasts: tuple[int, ...]
    _schema: SchemaWithNames | None = dataclasses.field(default=None, repr=False)  # on the host

    def text(self, tokens: ArrayLike | Sequence[int]) -> str:
        """One output's JSON. Unlike a tokenizer's `decode`, it leaves out any space that the index puts before a name.

        Args:
          tokens: one of a result's `tokens`.
        """
        tokenizer = self._on_host().tokenizer
        text_prefix = (self._ids.index.index.reading or Reading()).text_prefix
        before_names = b"".join(map(tokenizer.spelling, tokenizer.encode([text_prefix + "a"])[0]))[:-1]
        output = self._before_end(np.asarray(tokens))
        pieces = list(map(tokenizer.spelling, output))
        for start, stop, name in reversed(list(self._names(output))):
            value = b"".join(map(tokenizer.spelling, name.codes)).removeprefix(before_names).decode()
            pieces[start:stop] = [json.dumps(value, ensure_ascii=False)[1:-1].encode()]
        return b"".join(pieces).decode().lstrip(" ")

    def _on_host(self) -> SchemaWithNames:
        if self._schema is None:
            raise ValueError(
                "this needs the schema on the host, which a constraint loses in jax.jit or jax.tree.map"
            )
        return self._schema

    def _split(self, tokens: Sequence[int]) -> list[WrittenId]:
        return [name for _, _, name in self._names(tokens) if len(name.codes) < self._ids.index.length]

    def _names(self, tokens: Sequence[int]) -> Iterator[tuple[int, int, WrittenId]]:
        """Each string that stands where a name may, and is written as one: its first token, and the one after."""
        table, tokenizer = self._on_host().table, self._on_host().tokenizer
        stands_for = escapes_of(tokenizer).stands_for
        state = ROOT
        name = None
        start = read = 0
        for place, token in enumerate(tokens):
            if name and read == place and tokenizer.spelling(token).startswith(b'"'):
                yield start, place, name
                name = None
                state = table.ended[state]
            elif name and (code := stands_for.get(tuple(tokens[read : place + 1]))) is not None:
                name.codes.append(code)
                read = place + 1
            reached = table.tokens.next[state, table.tokens.class_of.flat[token]]
            state = table.begun[-1, reached]
            if state != reached:
                name = WrittenId([], continues=bool(table.continues[reached]))
                start = read = place + 1

    @property
    def _sizes(self) -> Sizes:
        return self._grammar_sizes

    def needed_codes(self) -> int:
        """A name that the model cannot write is never chosen, as any text of a grammar."""
        assert self.end_token is not None
        return self.end_token + 1

    def _start(self, batch: int, beams: int) -> _State:
        ids = self._ids.start(batch, beams)
        zeros = jnp.zeros((batch, beams), jnp.int32)
        most = self._leasts[-1]
        count = self._ids.count(batch, most) if most > 1 else ids.allowed.any(-1).astype(jnp.int32)
        return _State(
            automaton=zeros + ROOT,
            taken=zeros,
            supply=zeros + sum((count >= least).astype(jnp.int32) for least in self._leasts),
            in_name=zeros.astype(bool),
            escape_depth=zeros,
            escapes=jnp.zeros((batch, beams, len(self._escapes.escaped)), bool),
            ids=ids,
        )

    def _finished(self, state: _State) -> jax.Array:
        return state.automaton == FINISHED

    def _dead(self, state: _State) -> jax.Array:
        return state.automaton == DEAD

    def _keep(self, state: _State, live: jax.Array) -> _State:
        return dataclasses.replace(
            state, automaton=jnp.where(live, state.automaton, DEAD), in_name=state.in_name & live
        )

    # What the automaton allows: all but the inside of a name.

    def _has_whole_name(self, state: _State) -> jax.Array:
        return state.in_name & (state.escape_depth == 0) & self._ids.may_end(state.ids)

    def _moves(self, state: _State) -> tuple[jax.Array, jax.Array]:
        """[B, K, classes]: the state after each class of tokens, and whether the output can be finished from there."""
        is_whole = self._has_whole_name(state)
        source = jnp.where(is_whole, _at(self._table.ended, state.automaton), state.automaton)
        has_more = jnp.where(is_whole, self._ids.leaves_more(state.ids), state.ids.allowed.any(-1))
        case = state.supply[..., None], (~has_more[..., None]).astype(jnp.int32)
        targets = _at(self._table.tokens.next, source).astype(jnp.int32)
        room = jnp.maximum(
            self._budget - state.taken[..., None], _at(self._table.needed, *case, source[..., None])
        )
        return targets, _at(self._table.needed, *case, targets) < room

    # What the index allows.

    def _plain_masks(self, state: _State) -> jax.Array:
        plain = jnp.asarray(self._escapes.plain)[None, None]
        of_index = jnp.pad(
            state.ids.allowed, ((0, 0), (0, 0), (0, plain.shape[-1] - state.ids.allowed.shape[-1]))
        )
        return jnp.where((state.in_name & (state.escape_depth == 0))[..., None], of_index & plain, 0)

    def _escape_tokens(self, state: _State) -> jax.Array:
        """int32 [B, K, E]: the next token of each escape that a beam may go on with, or -1."""
        allowed = bit_at(state.ids.allowed, jnp.broadcast_to(self._escapes.escaped, state.escapes.shape))
        is_open = choose_state(state.escape_depth == 0, allowed, state.escapes) & state.in_name[..., None]
        return jnp.where(is_open, _at(self._escapes.spelled, state.escape_depth), -1)

    def _masks(self, state: _State, levels: range) -> jax.Array:
        def with_escapes(allowed: jax.Array, tokens: jax.Array) -> jax.Array:
            return allowed.at[tokens].set(True, mode="drop", wrap_negative_indices=False)

        allowed = jnp.take(self._moves(state)[1], self._table.tokens.class_of.ravel(), axis=-1, mode="clip")
        allowed = jax.vmap(jax.vmap(with_escapes))(allowed, self._escape_tokens(state))
        return pack_flags(allowed) | self._plain_masks(state)

    def _follow(self, state: _State, tokens: jax.Array, levels: range) -> _State:
        table = self._table
        classes = _at(table.tokens.class_of.ravel(), tokens)[..., None]
        reached, may_take = (
            jnp.take_along_axis(each, classes, -1, mode="clip")[..., 0] for each in self._moves(state)
        )

        is_plain = bit_at(self._plain_masks(state), tokens[..., None])[..., 0]
        escapes = self._escape_tokens(state) == tokens[..., None]
        completed = escapes & (_at(self._escapes.spelled, state.escape_depth + 1) < 0)
        stays = is_plain | escapes.any(-1)
        begins_with_quote = (
            _at(self._escapes.closing, tokens // WORD_BITS) >> (tokens % WORD_BITS).astype(U32) & 1
        )
        closes = self._has_whole_name(state) & (begins_with_quote == 1)
        allowed = (may_take | stays) & (tokens >= 0) & (tokens < self.vocab_size)

        assert self.end_token is not None
        codes = jnp.where(completed.any(-1), _at(self._escapes.escaped, completed.argmax(-1)), tokens)
        begun = _at(table.begun, state.supply, reached)
        opens = begun != reached
        ids = self._ids.step(
            state.ids,
            jnp.where(closes, self.end_token, codes),
            moves=allowed & (is_plain | completed.any(-1) | closes),
            forgets=(opens & ~_at(table.continues, reached)) | (state.in_name & ~stays & ~closes),
        )
        taken = jnp.where(reached == FINISHED, 0, state.taken + 1)
        room = jnp.maximum(self._budget - taken, _at(table.needed[:, 0], state.supply, reached))
        has_room = _at(table.needed_by_name, state.supply, reached) <= jnp.minimum(room, NEVER - 1)
        after = _State(
            automaton=begun,
            taken=taken,
            supply=state.supply,
            in_name=stays | (opens & has_room & ids.allowed.any(-1)),
            escape_depth=jnp.where(escapes.any(-1) & ~completed.any(-1), state.escape_depth + 1, 0),
            escapes=escapes,
            ids=ids,
        )
        return self._keep(after, allowed)


def _at(table: ArrayLike, *places: jax.Array) -> jax.Array:
    return jnp.asarray(table).at[places].get(mode="clip")
