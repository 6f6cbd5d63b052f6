"""Add and remove items in a stored index, atomically."""

from absl import flags

from static_dist._catalog import read_item_ids
from static_dist._index import load_index, update_index
from static_dist.launch.commands.flags import _flags, _reading


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("index", None, "The index's folder.", flag_values=values)
    add = f"Items to add, or to replace. They are read as the index's catalog was. {_reading.FORMATS}"
    flags.DEFINE_multi_string("add", None, add, flag_values=values)
    flags.DEFINE_multi_string(
        "remove", None, "Items to remove: a catalog, or item ids alone.", flag_values=values
    )
    _reading.define_flags(values)


def run(values: flags.FlagValues) -> None:
    _flags.require(values, "index")
    if not values.add and not values.remove:
        raise flags.Error("missing --add or --remove")
    if not values.add and (values.where or values.subset):
        raise flags.Error("--where and --subset apply to --add only")
    index = load_index(values.index)
    if values.end_token is None:
        values.end_token = index.end_token
    add = None
    if values.add:
        conditions = {name: condition for name, condition in index._outline.subsets if condition}
        add = _reading.catalog(values, values.add, conditions, like=index)
        if index._reading is None:
            print("The index has no record of how its catalog was read, so only the flags given here apply.")
    as_text = index.end_token is not None and index._contents.has_text_ids
    remove = (
        read_item_ids(values.remove, as_text, like=index, **_reading.layout(values)) if values.remove else []
    )
    index = update_index(values.index, add=add, remove=remove)
    print(
        f"Updated {values.index}: {len(set(remove)):,} items removed and {add.num_items if add else 0:,} added, "
        f"which leaves {index.num_items:,}. {index._contents.num_added:,} additions are pending."
    )
