"""Compiles a source for the device if it can, and else for the host."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, get_args

from static_dist._base import check_integer, unique_keys
from static_dist._catalog import Tokenizer, load_tokenizer
from static_dist._constraint import Sizes
from static_dist.grammar import _on_device, _on_host, _regex, _schema
from static_dist.grammar._automaton import ROOT, byte_automaton
from static_dist.grammar._grammar import Grammar
from static_dist.grammar._language import HostOnlyError, Language
from static_dist.grammar._matcher import Matcher
from static_dist.grammar._token_table import NEVER, token_table

MAX_LENGTH = 2**15
MAX_PATTERN, MAX_SOURCE = 50_000, 1_000_000  # characters
DEFAULT_LENGTH = 256

Where = Literal["auto", "device", "host"]
TokenizerSource = str | os.PathLike[str]
_Paths = tuple[Callable[[], Language], Callable[[], Matcher]]


def from_regex(
    pattern: str,
    tokenizer: TokenizerSource,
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
      path: "device" refuses a source that needs the host, and "host" never uses the device.
      end_token: by default, the tokenizer's.
    """
    return _checked(
        _pattern_paths, _text("pattern", pattern, MAX_PATTERN), tokenizer, max_length, path, end_token
    )


def from_json_schema(
    schema: str | Mapping[str, Any] | bool,
    tokenizer: TokenizerSource,
    *,
    max_length: int = DEFAULT_LENGTH,
    path: Where = "auto",
    end_token: int | None = None,
) -> Grammar:
    """Allows JSON on one line that is valid under `schema`, a dictionary or its text. See `from_regex`."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    return _checked(_schema_paths, _text("schema", text, MAX_SOURCE), tokenizer, max_length, path, end_token)


def from_lark(
    grammar: str,
    tokenizer: TokenizerSource,
    *,
    max_length: int = DEFAULT_LENGTH,
    path: Where = "auto",
    end_token: int | None = None,
) -> Grammar:
    """Allows what the rule `start` of `grammar` derives, in llguidance's dialect of Lark. See `from_regex`."""
    return _checked(
        _lark_paths, _text("grammar", grammar, MAX_SOURCE), tokenizer, max_length, path, end_token
    )


def _text(name: str, source: Any, limit: int) -> str:
    if not isinstance(source, str):
        raise ValueError(f"the {name} must be text, not {type(source).__name__}")
    if len(source) > limit:
        raise ValueError(f"a {name} has at most {limit:,} characters, not {len(source):,}")
    return source


def _pattern_paths(pattern: str, tokenizer: Tokenizer) -> _Paths:
    language = _regex.parse(pattern)
    return lambda: language, lambda: Matcher(_regex.as_lark(language), tokenizer, "the pattern")


def _schema_paths(text: str, tokenizer: Tokenizer) -> _Paths:
    try:
        schema = json.loads(text, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    _schema.check(schema)
    # These replace any options of the schema's own, which could tell the engine to ignore keywords.
    options = {"whitespace_flexible": False, "item_separator": _schema.COMMA, "key_separator": _schema.COLON}
    given = {"allOf": [schema]} if isinstance(schema, bool) else schema
    matcher = Matcher(f"start: %json {json.dumps(given | {'x-guidance': options})}", tokenizer, "the schema")
    return lambda: _schema.Translator(schema).language(schema), lambda: matcher


def _lark_paths(grammar: str, tokenizer: Tokenizer) -> _Paths:
    def language() -> Language:
        raise HostOnlyError("a Lark grammar may be context-free")

    return language, lambda: Matcher(grammar, tokenizer, "the grammar")


def _checked(paths: Any, source: str, tokenizer: Any, max_length: Any, path: Any, end_token: Any) -> Grammar:
    if path not in get_args(Where):
        raise ValueError(f"path must be one of {', '.join(get_args(Where))}, not {path!r}")
    length = check_integer("max_length", max_length, 1, MAX_LENGTH) + 1
    return _compiled(paths, source, load_tokenizer(tokenizer, end_token), length, path)


@functools.lru_cache(32)
def _compiled(
    paths: Callable[[str, Tokenizer], _Paths], source: str, tokenizer: Tokenizer, length: int, path: Where
) -> Grammar:
    sizes = Sizes(tokenizer.vocab_size, length, tokenizer.end_token)

    language, matcher = paths(source, tokenizer)
    try:
        if path == "host":
            raise HostOnlyError("the host path was asked for")
        table = token_table(*byte_automaton(language()), tokenizer)
    except HostOnlyError as reason:
        if path == "device":
            raise ValueError(f"this needs the host path, which is forbidden: {reason}") from None
        return _on_host.HostGrammar(sizes, matcher(), str(reason))
    if (needs := table.needs[ROOT]) == NEVER:
        raise ValueError("no text that this tokenizer can write is allowed")
    if needs > length:
        raise ValueError(f"the shortest output has {needs - 1:,} tokens, and max_length is {length - 1:,}")
    return _on_device.DeviceGrammar(sizes, _table=table)
