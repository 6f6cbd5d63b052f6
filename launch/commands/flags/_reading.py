"""The flags that say how to read a catalog."""

import functools
import re
from typing import Any

from absl import flags

from static_dist._catalog import Catalog, HasReading, read_catalog

FORMATS = "Parquet, CSV, TSV, JSON Lines, JSON, .npy or lines of text, compressed or not; or a glob. May be repeated."


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    boolean = functools.partial(flags.DEFINE_bool, default=None, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, default=None, flag_values=values)
    comma_separated = functools.partial(flags.DEFINE_list, default=None, flag_values=values)
    repeated = functools.partial(flags.DEFINE_multi_string, default=None, flag_values=values)

    comma_separated("id_columns", help="The column of the ID, or one for each level.")
    string("item_column", help="The column of the item ids, or '' to number the rows.")
    boolean(
        "item_first",
        help="The first word of each line, or each key of a JSON map, is the item id; --noitem_first if the whole "
        "line or the key is the ID. By default detected.",
    )
    comma_separated("level_offsets", help="Subtracted from the tokens: one, or one a level: 0,256,512.")
    comma_separated(
        "codebook_sizes", help="The codes at each level, if an ID is packed into one number: 256,256,256."
    )
    boolean("drop_padding", default=False, help="Drops the first row, whose tokens must all be equal.")
    string("where", help='An SQL condition that rows must meet: "stock > 0".')
    repeated(
        "subset",
        help='NAME=CONDITION, a subset that requests can choose: "fresh=age_days < 7". May be repeated.',
    )
    comma_separated("fields", help="Columns to store, for requests to filter and boost by: price,brand,tags.")
    repeated(
        "field",
        help="NAME=EXPRESSION, a field that is computed: \"tags=string_split(tags, '|')\". May be repeated.",
    )
    boolean("header", help="A CSV file has a header; --noheader if not. By default detected.")
    integer("skip_lines", help="Lines above that header. By default detected.")
    string(
        "tokenizer",
        help="Makes IDs from texts, or from lists of token strings: a model's name, or a tokenizer.json.",
    )
    string("text_prefix", default="", help='Put before each text: " " if it will follow a word.')
    boolean(
        "allow_unknown", default=False, help="Accepts texts with characters that the tokenizer does not know."
    )
    integer("end_token", help="Lets IDs vary in length; by default the tokenizer's.")


def layout(values: flags.FlagValues) -> dict[str, Any]:
    """The keywords that `read_catalog` and `read_item_ids` share."""
    return {name: values[name].value for name in ("item_column", "item_first", "header", "skip_lines")}


def catalog(
    values: flags.FlagValues,
    paths: list[str],
    rules: dict[str, str] | None = None,
    *,
    like: HasReading | None = None,
) -> Catalog:
    """Reads the files, and prints what was found.

    `rules` are the conditions of the subsets that apply unless --subset gives another of the same name. `like` is
    an index that the rows will be added to.
    """
    stored = like._reading if like is not None else None
    # To `read_catalog`, an empty prefix is one that was left out.
    if stored and stored.text_prefix and values["text_prefix"].present and not values.text_prefix:
        raise ValueError(
            f"--text_prefix='' would give other IDs than the index has, which was built with "
            f"text_prefix={stored.text_prefix!r}; leave it out, or build the index again"
        )
    found = read_catalog(
        paths,
        id_columns=values.id_columns or (),
        level_offsets=_integers(values, "level_offsets") or 0,
        codebook_sizes=_integers(values, "codebook_sizes"),
        drop_padding=values.drop_padding,
        where=values.where,
        subsets=(rules or {}) | named(values, "subset", "NAME=CONDITION"),
        fields=fields(values),
        tokenizer=values.tokenizer,
        text_prefix=values.text_prefix,
        allow_unknown=values.allow_unknown,
        end_token=values.end_token,
        like=like,
        progress=True,
        **layout(values),
    )
    print(found, flush=True)
    return found


def fields(values: flags.FlagValues) -> dict[str, str] | None:
    """As `read_catalog` takes them. --field may say how one of --fields is made."""
    columns = {name: name for name in values.fields or ()}
    return columns | named(values, "field", "NAME=EXPRESSION", name_pattern=".+") or None


def named(values: flags.FlagValues, flag: str, form: str, name_pattern: str = r"[\w.-]+") -> dict[str, str]:
    """The values of a repeated flag, each of which is a name, "=" and some text."""
    found: dict[str, str] = {}
    for text in values[flag].value or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not re.fullmatch(name_pattern, name) or not value or name in found:
            raise ValueError(f"--{flag} must be {form}, with a new name of one word, not {text!r}")
        found[name] = value
    return found


def _integers(values: flags.FlagValues, name: str) -> list[int]:
    texts = values[name].value or []
    if not all(map(str.isdecimal, texts)):
        raise ValueError(f"--{name} must be integers of at least 0, not {','.join(texts)!r}")
    return [int(text) for text in texts]
