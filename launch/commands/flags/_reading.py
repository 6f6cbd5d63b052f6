"""The flags that say how to read a catalog."""

import re
from typing import Any

from absl import flags

from static_dist._catalog import Catalog, read_catalog
from static_dist._index import Index
from static_dist.launch.commands.flags._flags import Topic

FORMATS = "Parquet, CSV, TSV, JSON Lines, JSON, .npy or lines of text, compressed or not; or a glob. May be repeated."
MAKING_IDS = "Rows that have no IDs"


def define_flags(values: flags.FlagValues) -> None:
    files = Topic(values, "The layout of the files")
    files.comma_separated("id_columns", "The column of the ID, or one for each level.")
    files.string("item_column", "The column of the item ids, or '' to number the rows.")
    files.switch(
        "item_first",
        "The first word of each line, or each key of a JSON map, is the item id; --noitem_first if the whole "
        "line or the key is the ID. By default detected.",
    )
    files.switch("header", "A CSV file has a header; --noheader if not. By default detected.")
    files.integer("skip_lines", "Lines above that header. By default detected.")

    rules = Topic(values, "Conditions, subsets and fields")
    rules.comma_separated(
        "fields", "Columns to store, for requests to filter and boost by: price,brand,tags."
    )
    rules.repeated(
        "field",
        "NAME=EXPRESSION, a field that is computed: \"tags=string_split(tags, '|')\". May be repeated.",
    )
    rules.repeated(
        "fields_from",
        "A second table, joined by item id, whose columns fields and conditions may use; or a glob. May be repeated.",
    )
    rules.string("fields_key", "That table's column of item ids. By default detected.")
    rules.string("where", 'An SQL condition that rows must meet: "stock > 0".')
    rules.repeated(
        "subset", 'NAME=CONDITION, a subset that requests can choose: "fresh=age_days < 7". May be repeated.'
    )

    made = Topic(values, MAKING_IDS)
    made.comma_separated("embed", "Columns of text to make the IDs from: title,categories.")
    made.string(
        "embedder", "The sentence model for that, as a folder or a name; by default all-MiniLM-L6-v2."
    )
    made.string("embedding_column", "Or a column of vectors to make the IDs from.")

    codes = Topic(values, "IDs that are numbers")
    codes.comma_separated("level_offsets", "Subtracted from the tokens: one, or one a level: 0,256,512.")
    codes.comma_separated(
        "codebook_sizes", "The codes at each level, if an ID is packed into one number: 256,256,256."
    )
    codes.switch("drop_padding", "Drops the first row, whose tokens must all be equal.", False)

    texts = Topic(values, "IDs that are texts, or vary in length")
    texts.string(
        "tokenizer",
        "Makes IDs from texts, or from lists of token strings: a model's name, or a tokenizer.json.",
    )
    texts.string("text_prefix", 'Put before each text: " " if it will follow a word.', "")
    texts.switch("allow_unknown", "Accepts texts with characters that the tokenizer does not know.", False)
    texts.integer("end_token", "Lets IDs vary in length; by default the tokenizer's.")


def layout(values: flags.FlagValues) -> dict[str, Any]:
    """The keywords that `read_catalog` and `read_item_ids` share."""
    return {name: values[name].value for name in ("item_column", "item_first", "header", "skip_lines")}


def catalog(
    values: flags.FlagValues,
    paths: list[str],
    rules: dict[str, str] | None = None,
    *,
    like: Index | None = None,
) -> Catalog:
    """Reads the files, and prints what was found.

    `rules` are the conditions of the subsets that apply unless --subset gives another of the same name. `like` is
    an index that the rows will be added to.
    """
    stored = like.contents.provenance.reading if like is not None else None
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
        fields_from=values.fields_from or None,
        fields_key=values.fields_key,
        tokenizer=values.tokenizer,
        text_prefix=values.text_prefix,
        allow_unknown=values.allow_unknown,
        end_token=values.end_token,
        embedding_column=values.embedding_column,
        embed=values.embed or (),
        embedder=values.embedder,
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
