"""Compiles a source for the device if it can, and else for the host."""

import functools
import json
import os
import re
from collections.abc import Mapping
from typing import Literal, Protocol, get_args, overload

from static_dist._base import check_integer
from static_dist._constraint import Sizes
from static_dist._hub import Tokenizer, load_tokenizer
from static_dist._index import Index, make_token_map
from static_dist._lists import check_catalog
from static_dist._trie import IndexConstraint
from static_dist.grammar._engine import Matcher
from static_dist.grammar._grammar import DeviceGrammar, Grammar, HostGrammar
from static_dist.grammar._names._constraint import CatalogGrammar, CatalogSchema
from static_dist.grammar._names._schema import compile_with_names
from static_dist.grammar._regular._automaton import NEVER, ROOT, byte_automaton, token_table
from static_dist.grammar._regular._language import (
    SURROGATES,
    Chain,
    Chars,
    Either,
    HostOnlyError,
    Language,
    Repeat,
    parse,
)
from static_dist.grammar._schema._document import CATALOG
from static_dist.grammar._schema._source import SchemaSource

# In Lark: a string, a comment, a pattern, or else a token that is named as in <think>.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*+"|//.*|#.*|/(?:\\.|[^/\\])++/|(?P<token><[^<>\s]++>)')
DEFAULT_LENGTH = 256
MAX_LENGTH = 2**15
MAX_PATTERN_CHARACTERS = 50_000
MAX_SOURCE_CHARACTERS = 1_000_000

Where = Literal["auto", "device", "host"]
JsonSchema = str | Mapping[str, object] | bool

_NOTHING_ALLOWED = "no text that this tokenizer can write is allowed"


class GrammarSource(Protocol):
    """What a grammar is compiled from. It gives a language for the device and a matcher for the host."""

    def __init__(self, text: str, tokenizer: Tokenizer): ...

    def language(self) -> Language:
        """Raises HostOnlyError if the device cannot take this source."""

    def matcher(self) -> Matcher: ...


class PatternSource:
    def __init__(self, text: str, tokenizer: Tokenizer):
        self._language = parse(text)
        self._tokenizer = tokenizer

    def language(self) -> Language:
        return self._language

    def matcher(self) -> Matcher:
        return Matcher(_as_lark(self._language), self._tokenizer, "the pattern")


class LarkSource:
    def __init__(self, text: str, tokenizer: Tokenizer):
        self._text = text
        self._tokenizer = tokenizer

    def language(self) -> Language:
        raise HostOnlyError("a Lark grammar may be context-free")

    def matcher(self) -> Matcher:
        return Matcher(_LARK_PIECE.sub(self._by_number, self._text), self._tokenizer, "the grammar")

    def _by_number(self, piece: re.Match[str]) -> str:
        """llguidance finds only special tokens by name, but any token by its number."""
        token = self._tokenizer.added_tokens.get(piece["token"])
        return piece[0] if token is None or token in self._tokenizer.special_tokens else f"<[{token}]>"


def _as_lark(language: Language) -> str:
    """A grammar for the host's engine, with every set spelled out, since its own \\w and case rules differ."""
    set_names: dict[Chars, str] = {}

    def spelled(part: Language) -> str:
        match part:
            case Chars():
                return set_names.setdefault(part, f"SET_{len(set_names)}")
            case Chain(parts):
                return f"({' '.join(map(spelled, parts))})" if parts else '""'
            case Either(parts):
                return f"({' | '.join(map(spelled, parts))})"
            case Repeat(inner, least, most):
                return '""' if most == 0 else f"({spelled(inner)}{{{least},{'' if most is None else most}}})"
        raise AssertionError(part)

    lines = ["start: TEXT", f"TEXT: {spelled(language)}"]
    for chars, name in set_names.items():
        spans = (chars - Chars((SURROGATES,))).spans
        listed = "".join(rf"\x{{{start:x}}}-\x{{{stop - 1:x}}}" for start, stop in spans)
        lines.append(f"{name}: /[{listed or 'a&&b'}]/")  # "a and b" is the empty set
    return "\n".join(lines)


def from_regex(
    pattern: str,
    tokenizer: str | os.PathLike[str],
    *,
    max_length: int = DEFAULT_LENGTH,
    path: Where = "auto",
    end_token: int | None = None,
) -> Grammar:
    """Allows the texts for which `re.fullmatch(pattern, text)` holds.

    Args:
      pattern: in Python's syntax. Lookarounds, backreferences and word boundaries are refused.
      tokenizer: a model's name on the Hugging Face hub, or a `tokenizer.json` or its folder.
      max_length: the most tokens before the end token.
      path: where masks are made. "device" refuses a source that needs the host, and "host" never uses the device.
      end_token: by default, the one that the files beside the tokenizer name.
    """
    _check_text("pattern", pattern, MAX_PATTERN_CHARACTERS)
    return _compile(PatternSource, pattern, tokenizer, max_length, path, end_token)


@overload
def from_json_schema(
    schema: JsonSchema, tokenizer: str | os.PathLike[str], *, catalog: IndexConstraint, max_length: int = ...
) -> CatalogGrammar: ...


@overload
def from_json_schema(
    schema: JsonSchema,
    tokenizer: str | os.PathLike[str],
    *,
    max_length: int = ...,
    path: Where = ...,
    end_token: int | None = ...,
) -> Grammar: ...


def from_json_schema(
    schema: JsonSchema,
    tokenizer: str | os.PathLike[str],
    *,
    max_length: int = DEFAULT_LENGTH,
    path: Where = "auto",
    end_token: int | None = None,
    catalog: IndexConstraint | None = None,
) -> Grammar | CatalogGrammar:
    """Allows JSON on one line that is valid under `schema`.

    On the host path a finished output is validated as well, and one that fails is marked not valid.

    Args:
      schema: a dictionary, or its text. A keyword that cannot be enforced is refused by name.
      tokenizer: a model's name on the Hugging Face hub, or a `tokenizer.json` or its folder.
      max_length: the most tokens before the end token.
      path: where masks are made. "device" refuses a source that needs the host, and "host" never uses the device.
      end_token: by default, the one that the files beside the tokenizer name.
      catalog: an index of this tokenizer's texts, placed and restricted as needed, but with no boost. A string that
        has `"x-catalog": true` is then one of its names. The schema then runs on the device, where recursion has a
        limit. The end token is the index's, and names may take the output beyond `max_length`.
    """
    if catalog is None:
        return _compile(SchemaSource, schema_text(schema), tokenizer, max_length, path, end_token)
    index = check_catalog("catalog", catalog).index
    if path not in ("auto", "device") or end_token not in (None, index.end_token):
        raise ValueError("a schema with a catalog runs on the device and ends in the index's end token")
    compiled = catalog_schema(schema, tokenizer, index, max_length)
    unwritable = [token for token in compiled.unwritable if token < index.vocab_size]
    if (used := index.codes_in_use()[:, unwritable].any(0)).any():
        raise ValueError(
            f"some names hold the token {unwritable[used.argmax()]}, which cannot be written in JSON"
        )
    return compiled.over(catalog)


def catalog_schema(
    schema: JsonSchema, tokenizer: str | os.PathLike[str], index: Index, max_length: int
) -> CatalogSchema:
    """The part of `from_json_schema` that needs no placed index."""
    if index.end_token is None:
        raise ValueError(f"{CATALOG} needs an index of text; build it with the model's tokenizer")
    if index.reading and index.reading.tokenizer is not None:
        make_token_map(index, tokenizer)  # which refuses an index that another tokenizer made
    loaded = _byte_tokenizer(tokenizer, index.end_token)
    if index.vocab_size > loaded.vocab_size or (index.reading and index.reading.code_formats):
        raise ValueError(
            f"{CATALOG} needs an index of text, and this one's codes are not the tokenizer's tokens"
        )
    compiled = compile_with_names(schema_text(schema), loaded)
    _check_shortest(compiled.shortest, check_integer("max_length", max_length, 1, MAX_LENGTH))
    return CatalogSchema(compiled, int(max_length))


def schema_text(schema: JsonSchema) -> str:
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    _check_text("schema", text, MAX_SOURCE_CHARACTERS)
    return text


def from_lark(
    grammar: str,
    tokenizer: str | os.PathLike[str],
    *,
    max_length: int = DEFAULT_LENGTH,
    path: Where = "auto",
    end_token: int | None = None,
) -> Grammar:
    """Allows the texts that the rule `start` of `grammar` derives.

    Args:
      grammar: in llguidance's dialect of Lark.
      tokenizer: a model's name on the Hugging Face hub, or a `tokenizer.json` or its folder.
      max_length: the most tokens before the end token.
      path: a Lark grammar always runs on the host, so "device" is refused.
      end_token: by default, the one that the files beside the tokenizer name.
    """
    _check_text("grammar", grammar, MAX_SOURCE_CHARACTERS)
    return _compile(LarkSource, grammar, tokenizer, max_length, path, end_token)


def _check_text(name: str, text: object, limit: int) -> None:
    if not isinstance(text, str):
        raise ValueError(f"the {name} must be text, not {type(text).__name__}")
    if len(text) > limit:
        raise ValueError(f"a {name} has at most {limit:,} characters, not {len(text):,}")


def _compile(
    kind: type[GrammarSource],
    text: str,
    tokenizer: str | os.PathLike[str],
    max_length: int,
    path: Where,
    end_token: int | None,
) -> Grammar:
    if path not in get_args(Where):
        raise ValueError(f"path must be one of {', '.join(get_args(Where))}, not {path!r}")
    max_length = check_integer("max_length", max_length, 1, MAX_LENGTH)
    return _compile_once(kind, text, _byte_tokenizer(tokenizer, end_token), max_length, path)


def _byte_tokenizer(tokenizer: str | os.PathLike[str], end_token: int | None) -> Tokenizer:
    loaded = load_tokenizer(tokenizer, end_token)
    if not loaded.spells_bytes:
        raise ValueError(
            "grammars need a tokenizer whose tokens spell out bytes, as byte-level BPE and SentencePiece do; "
            f"the decoder of {tokenizer} is {loaded.library.decoder}"
        )
    return loaded


@functools.lru_cache(32)
def _compile_once(
    kind: type[GrammarSource], text: str, tokenizer: Tokenizer, max_length: int, path: Where
) -> Grammar:
    sizes = Sizes(vocab_size=tokenizer.vocab_size, length=max_length + 1, end_token=tokenizer.end_token)
    source = kind(text, tokenizer)
    try:
        if path == "host":
            raise HostOnlyError("the host path was asked for")
        table = token_table(byte_automaton(source.language()), tokenizer)
    except HostOnlyError as reason:
        if path == "device":
            raise ValueError(f"this needs the host path, which is forbidden: {reason}") from None
        if not (matcher := source.matcher()).can_start():
            raise ValueError(_NOTHING_ALLOWED) from None
        return HostGrammar(sizes, matcher, str(reason))
    _check_shortest(table.tokens_needed[ROOT] - 1, max_length)
    return DeviceGrammar(sizes, _table=table)


def _check_shortest(tokens: int, max_length: int) -> None:
    if tokens + 1 == NEVER:
        raise ValueError(_NOTHING_ALLOWED)
    if tokens > max_length:
        raise ValueError(f"the shortest output has {tokens:,} tokens, and max_length is {max_length:,}")
