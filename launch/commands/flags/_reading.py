"""The flags that say how to read a catalog."""

import functools
import re
from typing import Any

from absl import flags

from static_dist._catalog import Catalog, HasReading, read_catalog

FORMATS = "Parquet, CSV, TSV, JSON Lines, JSON or .npy, compressed or not; or a glob. May be repeated."


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    flags.DEFINE_list("id_columns", None, "The column of the ID, or one for each level.", values)
    string("item_column", help="The column of the item ids, or '' to number the rows.")
    flags.DEFINE_list(
        "level_offsets", None, "Subtracted from the tokens: one, or one a level: 0,256,512.", values
    )
    flags.DEFINE_bool("drop_padding", False, "Drops the first row, whose tokens must all be equal.", values)
    string("where", help='An SQL condition that rows must meet: "stock > 0".')
    subset = 'NAME=CONDITION, a subset that requests can choose: "fresh=age_days < 7". May be repeated.'
    flags.DEFINE_multi_string("subset", None, subset, flag_values=values)
    flags.DEFINE_bool(
        "header", None, "A CSV file has a header; --noheader if not. By default detected.", values
    )
    flags.DEFINE_integer(
        "skip_lines", None, "Lines above that header. By default detected.", flag_values=values
    )
    string(
        "tokenizer",
        help="Makes IDs from a column of text or a file of lines: a model's name, or a tokenizer.json.",
    )
    string("text_prefix", default="", help='Put before each text: " " if it will follow a word.')
    flags.DEFINE_integer(
        "end_token", None, "Lets IDs vary in length; by default the tokenizer's.", flag_values=values
    )


def layout(values: flags.FlagValues) -> dict[str, Any]:
    return {name: values[name].value for name in ("item_column", "header", "skip_lines")}


def catalog(
    values: flags.FlagValues,
    paths: list[str],
    rules: dict[str, str] | None = None,
    *,
    like: HasReading | None = None,
) -> Catalog:
    """`rules` are the subsets that apply unless --subset gives another of the same name."""
    subsets: dict[str, str] = {}
    for text in values.subset or ():
        name, _, rule = (part.strip() for part in text.partition("="))
        if not re.fullmatch(r"[\w.-]+", name) or not rule or name in subsets:
            raise ValueError(f"--subset must be NAME=CONDITION, with a new name of one word, not {text!r}")
        subsets[name] = rule
    found = read_catalog(
        paths,
        id_columns=values.id_columns or (),
        level_offsets=[int(text) if text.isdecimal() else text for text in values.level_offsets or ["0"]],
        drop_padding=values.drop_padding,
        where=values.where,
        subsets=(rules or {}) | subsets,
        tokenizer=values.tokenizer,
        text_prefix=values.text_prefix,
        end_token=values.end_token,
        progress=True,
        like=like,
        **layout(values),
    )
    print(found, flush=True)
    return found
