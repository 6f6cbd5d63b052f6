"""Add and remove items in a stored index, or change their fields and subsets, atomically."""

import collections
from typing import cast

from absl import flags

from static_dist._catalog import Catalog, Changes, possible_item_ids, read_changes, read_item_ids
from static_dist._index import (
    Index,
    ItemId,
    NewValues,
    conditions_for_files,
    load_index,
    update_index,
)
from static_dist.launch.commands.flags import _flags, _reading

_CHANGES = ("add", "remove", "set", "join", "leave")


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "The index's folder.")
    main.repeated(
        "add", f"Items to add, or to replace. They are read as the index's catalog was. {_reading.FORMATS}"
    )
    main.repeated("remove", "Items to remove: a catalog, or item ids alone.")
    main.repeated("set", "A table of item ids and new values, with a column for each field that changes.")
    main.choice(
        "empty",
        "What an empty cell in a file for --set does to the item's value. By default, one that would erase a value "
        "is an error.",
        enum_values=("clear", "keep"),
    )
    main.repeated("join", "SUBSET=FILE: the items in the file enter the subset. May be repeated.")
    main.repeated("leave", "SUBSET=FILE: the items in the file leave the subset. May be repeated.")
    _reading.define_flags(values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    if not any(values[name].value for name in _CHANGES):
        raise flags.Error("missing --add or --remove, or one of --set, --join and --leave")
    if not values.add and (values.where or values.subset):
        raise flags.Error("--where and --subset apply to --add only")
    if not values.add and (values.embed or values.embedder or values.embedding_column):
        raise flags.Error("--embed, --embedder and --embedding_column apply to --add only")
    if not values.add and (values.fields_from or values.fields_key):
        raise flags.Error(
            "--fields_from applies to --add only; to change items' values, give that table to --set"
        )
    if not values.add and not values.set and (values.fields or values.field):
        raise flags.Error("--fields and --field apply to --add and --set only")
    if values.empty and not values.set:
        raise flags.Error("--empty applies to --set only")
    before = index = load_index(values.index)
    if values.end_token is None:
        values.end_token = index.end_token
    conditions = {name: condition for name, condition in index.contents.outline.subsets if condition}
    add = None
    if values.add:
        add = _reading.catalog(values, values.add, conditions, like=index)
        if index.contents.provenance.reading is None:
            print("The index has no record of how its catalog was read, so only the flags given here apply.")
    remove = _item_ids(values, values.remove, index) if values.remove else []
    join = _moves(values, "join", index)
    leave = _moves(values, "leave", index)
    changes = Changes()
    if values.set:
        changes = read_changes(
            values.set,
            index,
            conditions_for_files(index, without=join | leave),
            empty=values.empty,
            fields=_reading.fields(values),
            **_reading.layout(values),
        )
    index = update_index(
        values.index, add=add, remove=remove, set_fields=cast(NewValues, changes), join=join, leave=leave
    )
    for name, count in (_erased(add, before) if add and before.fields else {}).items():
        print(f"{count:,} replaced items had a value of {name}, and their new rows have none.")
    for name, found in changes.fields.items():
        stated = [value for item_id, value in found.values.items() if item_id not in found.unsure]
        cleared = f", {stated.count(None):,} of them to NULL" if None in stated else ""
        print(f"Set {name} for {len(stated):,} items{cleared}.")
    for verb, moves in (("joined", join), ("left", leave)):
        for name, item_ids in moves.items():
            print(f"Subset {name}: {len(set(item_ids)):,} items {verb}.")
    if (where := index.contents.provenance.where) and (values.add or values.set):
        print(f"Items that do not meet the build's --where={where!r} are left out.")
    print(
        f"Updated {values.index}: {len(set(remove)):,} items removed and {add.num_items if add else 0:,} added, "
        f"which leaves {index.num_items:,} (from {before.num_items:,}). "
        f"{index.contents.num_added:,} additions are pending."
    )


def _erased(add: Catalog, before: Index) -> collections.Counter[str]:
    """For each field, how many of its values the added rows replace with NULL."""
    counts: collections.Counter[str] = collections.Counter()
    contents = before.contents
    for chunk in () if add.numbered_by_row else add.without_content():
        assert chunk.item_ids is not None and chunk.fields is not None
        for name in before.fields:
            lacking = chunk.item_ids[chunk.fields[name].is_null().to_numpy()]
            if len(item_ids := possible_item_ids("add", lacking, contents.item_id_dtype)):
                _, rows = contents.field_rows(item_ids, [name])
                counts[name] += len(rows) - rows[name].null_count
    return +counts


def _moves(values: flags.FlagValues, flag: str, index: Index) -> dict[str, list[ItemId]]:
    files = _reading.named(values, flag, "SUBSET=FILE")
    return {name: _item_ids(values, [path], index) for name, path in files.items()}


def _item_ids(values: flags.FlagValues, paths: list[str], index: Index) -> list[ItemId]:
    as_text = index.end_token is not None and index.contents.has_text_ids
    return read_item_ids(paths, as_text, like=index, **_reading.layout(values))
