"""The flags that say what constrains `decode`: an index, or a pattern, schema or grammar."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import get_args

from absl import flags

from static_dist import grammar
from static_dist._catalog import Tokenizer, load_tokenizer
from static_dist._index import Index, load_index
from static_dist.grammar import _DEFAULT_LENGTH as DEFAULT_LENGTH, _Where as Where

_KINDS = ("index", "regex", "json_schema", "grammar")
_GRAMMAR_FLAGS = ("tokenizer", "max_length", "grammar_path", "end_token")


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    string("index", help="The index's folder.")
    string("regex", help="In place of --index: a pattern that each answer must match in full.")
    string("json_schema", help="In place of --index: a file with a JSON Schema.")
    string("grammar", help="In place of --index: a file with a Lark grammar.")
    string("tokenizer", help="For those three: a model's name, or a tokenizer.json.")
    flags.DEFINE_integer(
        "max_length", DEFAULT_LENGTH, "For those three: the most tokens in an answer.", flag_values=values
    )
    flags.DEFINE_enum(
        "grammar_path", "auto", get_args(Where), "For those three: where masks are made.", values
    )
    flags.DEFINE_integer(
        "end_token", None, "For those three; by default the tokenizer's.", flag_values=values
    )


@dataclasses.dataclass(frozen=True)
class Source:
    allowed: Index | grammar.Grammar
    digest: str
    tokenizer: Tokenizer | None = None


def read(values: flags.FlagValues) -> Source:
    if len(given := [kind for kind in _KINDS if values[kind].value is not None]) != 1:
        raise flags.Error(f"{'give only one' if given else 'missing one'} of --{', --'.join(_KINDS)}")
    if given == ["index"]:
        if stray := [name for name in _GRAMMAR_FLAGS if values[name].present]:
            raise flags.Error(f"--{stray[0]} does not apply to --index")
        index = load_index(values.index)
        return Source(index, index._digest)
    if not values.tokenizer:
        raise flags.Error(f"--{given[0]} needs --tokenizer")
    text = values[given[0]].value
    try:
        text = text if given == ["regex"] else Path(text).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{text} is not UTF-8 text") from None
    options = {"max_length": values.max_length, "path": values.grammar_path, "end_token": values.end_token}
    make = {
        "regex": grammar.from_regex,
        "json_schema": grammar.from_json_schema,
        "grammar": grammar.from_lark,
    }
    allowed = make[given[0]](text, values.tokenizer, **options)
    tokenizer = load_tokenizer(values.tokenizer, values.end_token)
    digest = hashlib.sha256(f"{given} {options} {text!r} {tokenizer.library.to_str()}".encode()).hexdigest()
    return Source(allowed, digest, tokenizer)
