"""The index on the host.

`_format` defines how the trie is encoded, and lists its arrays. `build/` makes it in memory or on
disk, `store/` keeps it in a folder, and `changes/` adds and removes items. `_column` holds the items'
values. `Index` joins the built trie with the changes made since, and with the record of how it was made.
"""

from static_dist._index._column import json_values
from static_dist._index._contents import Contents, ItemId
from static_dist._index._format import (
    ADDRESS_BITS,
    COUNT_BITS,
    DEVICE_ARRAYS,
    EDGE_SETS,
    FIRST,
    KIND_SHIFT,
    LINK_BYTES,
    LINKS,
    LIST,
    MASK,
    MAX_ADDED,
    ONE_ID_BIT,
    POOL,
    SETS_REDUCTION,
    TAIL_BIT,
    TOKENS,
    Coding,
    EdgeArray,
    Level,
    Outline,
    Packing,
    added_dense_levels,
    choose_dense_levels,
    is_row,
    unpack_links,
)
from static_dist._index._host_trie import NextEdges, Trie
from static_dist._index._index import (
    CatalogLike,
    FieldValues,
    Index,
    ItemIds,
    NewValues,
    build_index,
    conditions_for_files,
    flatten_ids,
    load_again,
    load_index,
    nested,
)
from static_dist._index._summary import IndexSummary
from static_dist._index._token_map import (
    MissingTokensError,
    check_offsets,
    check_trained_for,
    codebooks_digest,
    make_token_map,
)
from static_dist._index.build._on_disk import build_index_on_disk
from static_dist._index.changes._edits import SCOPE_SHIFT, EditedTrie, Overlay
from static_dist._index.changes._stored import compact_index, update_index
from static_dist._index.store._arrays import Array, StoredArray
from static_dist._index.store._layers import ChangeLayer
from static_dist._index.store._store import StoredAs, stored_as
