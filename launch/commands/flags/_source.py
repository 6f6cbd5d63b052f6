"""The flags that say what constrains `decode`: an index, or a pattern, schema or grammar."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import get_args

from absl import flags

from static_dist import grammar
from static_dist._hub import load_tokenizer, tokenizer_digest
from static_dist._index import Index, load_index
from static_dist.grammar import _DEFAULT_LENGTH as DEFAULT_LENGTH, _Where as Where
from static_dist.launch.commands.flags import _flags

_GRAMMAR_MAKERS = {
    "regex": grammar.from_regex,
    "json_schema": grammar.from_json_schema,
    "grammar": grammar.from_lark,
}
_KINDS = ("index", *_GRAMMAR_MAKERS)


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    string("index", help="The index's folder.")
    string("regex", help="In place of --index: a pattern that each answer must match in full.")
    string("json_schema", help="In place of --index: a file with a JSON Schema.")
    string("grammar", help="In place of --index: a file with a Lark grammar.")
    integer("max_length", DEFAULT_LENGTH, "For those three: the most tokens in an answer.")
    flags.DEFINE_enum(
        "grammar_path", "auto", get_args(Where), "For those three: where masks are made.", values
    )
    integer("end_token", None, "For those three; by default the tokenizer's.")


@dataclasses.dataclass(frozen=True)
class Source:
    allowed: Index | grammar.Grammar
    digest: str

    @property
    def index(self) -> Index | None:
        return self.allowed if isinstance(self.allowed, Index) else None


def read(values: flags.FlagValues) -> Source:
    kinds = [kind for kind in _KINDS if values[kind].value is not None]
    if len(kinds) != 1:
        raise flags.Error(f"{'give only one' if kinds else 'missing one'} of --{', --'.join(_KINDS)}")
    if kinds != ["index"]:
        return _read_grammar(values, kinds[0])
    if stray := list(_flags.given(values, "max_length", "grammar_path", "end_token")):
        raise flags.Error(f"--{stray[0]} does not apply to --index")
    index = load_index(values.index)
    return Source(index, index._digest)


def _read_grammar(values: flags.FlagValues, kind: str) -> Source:
    tokenizer = values.tokenizer or values.checkpoint
    if not tokenizer:
        raise flags.Error(f"--{kind} needs --tokenizer or --checkpoint")
    given = values[kind].value
    try:
        text = given if kind == "regex" else Path(given).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{given} is not UTF-8 text") from None
    options = {"max_length": values.max_length, "path": values.grammar_path, "end_token": values.end_token}
    allowed = _GRAMMAR_MAKERS[kind](text, tokenizer, **options)
    vocabulary = tokenizer_digest(load_tokenizer(tokenizer, values.end_token))
    return Source(allowed, hashlib.sha256(f"{kind} {options} {text!a} {vocabulary}".encode()).hexdigest())
