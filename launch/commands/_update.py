"""Add and remove items in a stored index, or change their fields and subsets, atomically."""

import functools

from absl import flags

from static_dist._catalog import Changes, read_changes, read_item_ids
from static_dist._index import Index, ItemId, load_index, update_index
from static_dist.launch.commands.flags import _flags, _reading

_CHANGES = ("add", "remove", "set", "join", "leave")


def define_flags(values: flags.FlagValues) -> None:
    repeated = functools.partial(flags.DEFINE_multi_string, default=None, flag_values=values)
    flags.DEFINE_string("index", None, "The index's folder.", flag_values=values)
    repeated(
        "add",
        help=f"Items to add, or to replace. They are read as the index's catalog was. {_reading.FORMATS}",
    )
    repeated("remove", help="Items to remove: a catalog, or item ids alone.")
    repeated("set", help="A table of item ids and new values, with a column for each field that changes.")
    repeated("join", help="SUBSET=FILE: the items in the file enter the subset. May be repeated.")
    repeated("leave", help="SUBSET=FILE: the items in the file leave the subset. May be repeated.")
    _reading.define_flags(values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    if not any(values[name].value for name in _CHANGES):
        raise flags.Error("missing --add or --remove, or one of --set, --join and --leave")
    if not values.add and (values.where or values.subset):
        raise flags.Error("--where and --subset apply to --add only")
    if not values.add and not values.set and (values.fields or values.field):
        raise flags.Error("--fields and --field apply to --add and --set only")
    index = load_index(values.index)
    if values.end_token is None:
        values.end_token = index.end_token
    conditions = {name: condition for name, condition in index._outline.subsets if condition}
    add = None
    if values.add:
        add = _reading.catalog(values, values.add, conditions, like=index)
        if index._reading is None:
            print("The index has no record of how its catalog was read, so only the flags given here apply.")
    remove = _item_ids(values, values.remove, index) if values.remove else []
    join = _moves(values, "join", index)
    leave = _moves(values, "leave", index)
    changes = Changes()
    if values.set:
        followed = {name: condition for name, condition in conditions.items() if name not in join | leave}
        changes = read_changes(
            values.set, index, followed, fields=_reading.fields(values), **_reading.layout(values)
        )
    index = update_index(
        values.index,
        add=add,
        remove=remove,
        set_fields=changes.values,
        join=join | changes.moves(is_member=True),
        leave=leave | changes.moves(is_member=False),
    )
    for name, new_values in changes.values.items():
        print(f"Set {name} for {len(new_values):,} items.")
    for name, verdicts in changes.members.items():
        print(f"Subset {name}: {sum(verdicts.values()):,} of these {len(verdicts):,} items are in it.")
    for verb, moves in (("joined", join), ("left", leave)):
        for name, item_ids in moves.items():
            print(f"Subset {name}: {len(set(item_ids)):,} items {verb}.")
    print(
        f"Updated {values.index}: {len(set(remove)):,} items removed and {add.num_items if add else 0:,} added, "
        f"which leaves {index.num_items:,}. {index._contents.num_added:,} additions are pending."
    )


def _moves(values: flags.FlagValues, flag: str, index: Index) -> dict[str, list[ItemId]]:
    files = _reading.named(values, flag, "SUBSET=FILE")
    return {name: _item_ids(values, [path], index) for name, path in files.items()}


def _item_ids(values: flags.FlagValues, paths: list[str], index: Index) -> list[ItemId]:
    as_text = index.end_token is not None and index._contents.has_text_ids
    return read_item_ids(paths, as_text, like=index, **_reading.layout(values))
