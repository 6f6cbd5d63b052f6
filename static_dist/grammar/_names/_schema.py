"""A schema's automaton, in which a catalog string is any text between two marks.

A mark is a control character, which JSON never holds, so no token takes that move: the constraint takes it when
the index begins a name, and when it has a whole one. Other branches of an `anyOf` pass over a mark, and stay open.
"""

import dataclasses
import functools
import logging

import jax
import numpy as np

from static_dist._hub import Tokenizer
from static_dist.grammar._names._narrow import Reach, narrowed
from static_dist.grammar._regular import _language
from static_dist.grammar._regular._automaton import (
    DEAD,
    FINISHED,
    NEVER,
    ROOT,
    TokenTable,
    byte_automaton,
    distances,
    token_moves,
    token_table,
)
from static_dist.grammar._regular._language import Chain, HostOnlyError, Language, Repeat, literal
from static_dist.grammar._schema._document import CATALOG, Keywords, Schema
from static_dist.grammar._schema._source import SchemaSource
from static_dist.grammar._schema._translate import (
    Ancestors,
    Translator,
    counts,
    enclosed,
    number,
    separated,
    short_number,
)

TOKENS_A_NAME = 32  # kept for each name that is yet to come

_MARKS = "".join(map(chr, range(0x20)))
_WHOLE = "\x00"
_ANOTHER = "\x01"  # begins a name that must differ from those before it in its array
_FIRST_FRESH = 2  # the other marks begin any name, each where a request has enough items for some `minItems`
_ANY_TEXT = _language.parse(r'([^"\\\x00-\x1f]|\\[ -~])*')
# The first of these whose automaton fits the device is taken.
_REACHES = (Reach(8, 2), Reach(4, 2, 256, 32), Reach(3, 1, 128, 16), Reach(2, 1, 64, 8))


class _NameTranslator(Translator):
    """For a narrowed schema."""

    def __init__(self, root: Schema):
        super().__init__(root)
        self.fresh_marks = {1: chr(_FIRST_FRESH)}  # by the items that must be there
        self.has_unique_items = False

    def _of_type(self, name: str, schema: Keywords, ancestors: Ancestors) -> Language:
        if schema.get(CATALOG):
            return _name(self.fresh_marks[1])
        if name in ("integer", "number"):
            try:
                return number(schema, whole=name == "integer")
            except HostOnlyError:
                return short_number(schema, whole=name == "integer")
        if "additionalItems" in schema:
            return self._tuple(schema, ancestors)
        if schema.get("uniqueItems"):
            return self._distinct_names(schema)
        return super()._of_type(name, schema, ancestors)

    def _tuple(self, schema: Keywords, ancestors: Ancestors) -> Language:
        least, most = counts(schema, "Items")
        leading = [self.language(each, ancestors) for each in schema["items"][:most]]
        other = separated(self.language(schema["additionalItems"], ancestors))
        rest: Language = Repeat(other, max(0, least - len(leading)), most and most - len(leading))
        for place, item in reversed(list(enumerate(leading))):
            rest = Repeat(Chain((separated(item) if place else item, rest)), int(place < least), 1)
        return enclosed("[]", rest)

    def _distinct_names(self, schema: Keywords) -> Language:
        self.has_unique_items = True
        least, most = counts(schema, "Items")
        first = self.fresh_marks.setdefault(max(1, least), chr(_FIRST_FRESH + len(self.fresh_marks)))
        if first not in _MARKS:
            raise ValueError(
                f"arrays with uniqueItems may have at most {len(self.fresh_marks) - 1} different minItems"
            )
        others = Repeat(separated(_name(_ANOTHER)), max(0, least - 1), most and most - 1)
        return enclosed("[]", Repeat(Chain((_name(first), others)), min(1, least), int(most != 0)))


def _name(mark: str) -> Language:
    return enclosed('""', Chain((literal(mark), _ANY_TEXT, literal(_WHOLE))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class NameTable:
    """A request's supply is how many of the schema's `leasts` its items reach. S is the automaton's states."""

    tokens: TokenTable
    begun: np.ndarray  # int32 [supplies, S]: the state once a name begins, or the same if none can
    ended: np.ndarray  # int32 [S]: the state once a name is whole
    continues: np.ndarray  # bool [S]: whether a name that begins here must differ from those before it
    needed: (
        np.ndarray
    )  # int32 [supplies, 2, S]: tokens to finish with; in [:, 1], if this array has no item left
    needed_by_name: np.ndarray  # int32 [supplies, S]: the same, by way of a name that begins here


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class SchemaWithNames:
    table: NameTable
    tokenizer: Tokenizer
    leasts: tuple[int, ...]  # 1, and then each `minItems` that changes what can be written
    has_unique_items: bool
    shortest: int  # the fewest tokens outside names, before the end token
    kept: int  # the most tokens that are ever kept for names to come


def _widest_automaton(root: Schema, tokenizer: Tokenizer) -> tuple[_NameTranslator, np.ndarray, TokenTable]:
    """With its moves for the marks, [states, marks], and for the tokens."""
    failed = None
    for reach in _REACHES:
        try:
            if (schema := narrowed(root, reach)) == failed:
                continue
            failed = schema
            translator = _NameTranslator(schema)
            automaton = byte_automaton(translator.language(schema), _MARKS)
            marked = automaton.moves[:, : len(_MARKS)].copy()
            automaton.moves[:, : len(_MARKS)] = DEAD
            tokens = token_table(automaton, tokenizer)
        except HostOnlyError as error:
            reason = str(error)
            continue
        if reach != _REACHES[0]:
            logging.getLogger("static_dist").warning(
                "To fit the device, the schema is held to %d levels of recursion, %d of nesting in a value of any "
                "type, a maxLength of %d and a maxItems of %d.",
                *reach,
            )
        return translator, marked, tokens
    raise ValueError(f"{CATALOG} cannot go with this schema: {reason}")


@functools.lru_cache(32)
def compile_with_names(text: str, tokenizer: Tokenizer) -> SchemaWithNames:
    translator, marked, tokens = _widest_automaton(
        SchemaSource(text, tokenizer, with_names=True).schema, tokenizer
    )
    states = np.arange(len(tokens.next), dtype=np.int32)
    marked = np.pad(marked, ((0, len(states) - len(marked)), (0, 0)))
    after = dict(zip(_MARKS, np.where(marked == DEAD, states[:, None], marked).T, strict=True))
    moves = token_moves(tokens.next)

    def by_name(begun: np.ndarray, cost: int) -> list[tuple[int, int, int]]:
        return [
            (state, after[_WHOLE][begun[state]], cost) for state in np.flatnonzero(begun != states).tolist()
        ]

    def to_finish(begun: np.ndarray, cost: int) -> np.ndarray:
        return distances([*moves, *by_name(begun, cost)], {FINISHED: 0}, len(states))

    leasts = sorted(translator.fresh_marks)
    fresh = [states]
    for least in leasts:
        fresh.append(after[translator.fresh_marks[least]][fresh[-1]])
    begun = [states, *(after[_ANOTHER][each] for each in fresh[1:])]
    # If fewer items than the most that an array needs leave no output at all, nothing is gained by counting them.
    if to_finish(begun[-2], 0)[ROOT] == NEVER:
        leasts, fresh, begun = [1], [states, fresh[-1]], [states, begun[-1]]
    needed = np.array([to_finish(each, TOKENS_A_NAME) for each in begun])
    exhausted = []  # the next name must then be in another place, where every item is allowed again
    for each, own in zip(fresh, needed, strict=True):
        goals = {state: cost + own[target] for state, target, cost in by_name(each, TOKENS_A_NAME)}
        exhausted.append(distances(moves, goals | {FINISHED: 0}, len(states)))
    outside_names = to_finish(begun[-1], 0)
    table = NameTable(
        tokens=tokens,
        begun=np.array(begun),
        ended=after[_WHOLE].copy(),
        continues=after[_ANOTHER] != states,
        needed=np.stack([needed, exhausted], 1),
        needed_by_name=TOKENS_A_NAME + np.take_along_axis(needed, after[_WHOLE][np.array(begun)], 1),
    )
    return SchemaWithNames(
        table=table,
        tokenizer=tokenizer,
        leasts=tuple(leasts),
        has_unique_items=translator.has_unique_items,
        shortest=int(outside_names[ROOT]) - 1,
        kept=max(TOKENS_A_NAME, int((needed[-1] - outside_names).max())),
    )
