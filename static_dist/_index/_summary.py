"""What `static-dist inspect` shows, as records."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import numpy as np

from static_dist._base import progress_bar
from static_dist._catalog import arrow, follows_clock
from static_dist._ids import IdReport
from static_dist._index._contents import Contents, ItemId
from static_dist._index.store._layers import keys_in
from static_dist._sql import rows_meeting, whole_columns

_EXAMPLES = 3
_VERIFY_ENTRIES = 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class LevelSummary:
    """One level of the trie as it was built, without pending changes.

    Attributes:
      dense: whether every node keeps its children as a bit mask.
      nodes: the prefixes whose children are stored at this level.
      edges: their children.
      widest: the most children that a node has.
      tails: the edges that have one ID below them, and hold the rest of it.
      device_bytes: the level's size on the devices.
    """

    dense: bool
    nodes: int
    edges: int
    widest: int
    tails: int
    device_bytes: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class IndexSummary:
    """What an index holds. Made by `Index.summary`; `dataclasses.asdict` makes it ready for `json.dumps`.

    Attributes:
      num_items: the items, after pending changes.
      num_ids: their distinct IDs.
      length: tokens in an ID; with an end token, the most that there can be, that token included.
      vocab_size: codes a level.
      end_token: the token after each ID, if their lengths vary.
      item_id_type: "strings", "integers" or "row numbers".
      examples: a few item ids, each with its ID.
      subset_sizes: the items in each subset.
      subset_conditions: the SQL condition of each subset that was made from one.
      field_types: the type of each field.
      field_expressions: the SQL expression of each field that was made from one.
      reading: the options of `read_catalog` that the index remembers, where they are not the defaults.
      num_added: pending additions.
      num_removed: pending removals.
      num_moved: items whose subsets have changed since the index was built.
      num_set: pending new values of fields.
      device_bytes: one whole copy of what the search reads, without pending changes.
      disk_bytes: the stored arrays, without pending changes.
      format_version: of the stored form.
      digest: equal for stored indexes with equal arrays and token names; empty unless the index was loaded.
      levels: for each level: `dense`, `nodes`, `edges`, `widest`, `tails` and `device_bytes`.
      long_tail_tokens: the tokens of tails that are too long to be held in their edges.
      id_report: if the index makes its own IDs, what its last build did: the `new_items` that got IDs, the
        `collisions` among them, those `moved` to a neighbouring prefix, and the relative `errors` after each level.
    """

    num_items: int
    num_ids: int
    length: int
    vocab_size: int
    end_token: int | None
    item_id_type: Literal["strings", "integers", "row numbers"]
    examples: tuple[tuple[ItemId, list[int]], ...]
    subset_sizes: Mapping[str, int]
    subset_conditions: Mapping[str, str]
    reading: Mapping[str, object]
    num_added: int
    num_removed: int
    num_moved: int
    device_bytes: int
    disk_bytes: int
    format_version: int
    digest: str
    levels: tuple[LevelSummary, ...]
    long_tail_tokens: int
    field_types: Mapping[str, str] = dataclasses.field(default_factory=dict)
    field_expressions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    num_set: int = 0
    id_report: IdReport | None = None


def summarize(contents: Contents, digest: str) -> IndexSummary:
    outline = contents.outline
    numbered = contents.provenance.next_row is not None
    sizes = (
        np.sum([part.subset_sizes() for part in contents.tries], axis=0).tolist() if outline.subsets else []
    )
    levels = tuple(
        LevelSummary(
            dense=number < outline.dense_levels,
            nodes=level.rows,
            edges=level.edges,
            widest=level.widest,
            tails=level.tails,
            device_bytes=outline.level_bytes(number),
        )
        for number, level in enumerate(outline.levels)
    )
    built_arrays = contents.built_arrays().values()
    return IndexSummary(
        num_items=contents.num_items,
        num_ids=contents.num_ids,
        length=outline.length,
        vocab_size=outline.vocab_size,
        end_token=outline.end_token,
        item_id_type="strings" if contents.has_text_ids else "row numbers" if numbered else "integers",
        examples=_examples(contents),
        subset_sizes={
            name: _size_now(contents, sql) if follows_clock(sql, contents.provenance.fields) else size
            for (name, sql), size in zip(outline.subsets, sizes, strict=True)
        },
        subset_conditions={name: condition for name, condition in outline.subsets if condition},
        field_types=contents.field_types,
        field_expressions={
            field.name: field.expression for field in contents.provenance.fields if field.expression
        },
        reading=_reading_options(contents),
        num_added=contents.num_added,
        num_removed=contents.num_removed,
        num_moved=len(contents.built.items.keys) - contents.num_removed,
        num_set=sum(len(keys_in(column.layers)) for column in contents.built_fields.values()),
        device_bytes=outline.device_bytes(),
        disk_bytes=sum(len(array) * array.dtype.itemsize for array in built_arrays),
        format_version=contents.provenance.version,
        digest=digest,
        levels=levels,
        long_tail_tokens=outline.pool_tokens,
        id_report=contents.provenance.id_report,
    )


def _size_now(contents: Contents, condition: str) -> int:
    """Of a subset that follows the clock."""
    size = 0
    for number, edited in enumerate(contents.tries):
        present = edited.item_sets(np.arange(edited.trie.outline.num_items)) & 1 == 1
        names = contents.check_fields(whole_columns(condition))
        columns = {name: contents.field(number, name).whole for name in names}
        meets = rows_meeting(condition, arrow().table(columns or {"unused": present}))
        size += int(np.count_nonzero(present & meets))
    return size


def _examples(contents: Contents) -> tuple[tuple[ItemId, list[int]], ...]:
    trie = contents.built.trie
    count = trie.outline.num_items
    positions = np.linspace(0, count - 1, min(_EXAMPLES, count), dtype=np.int64)
    positions = positions[contents.built.item_sets(positions) != 0]
    ids = [one_id[one_id != trie.outline.end_token].tolist() for one_id in trie.ids(positions)]
    return tuple(zip(trie.item_ids(positions).tolist(), ids, strict=True))


def _reading_options(contents: Contents) -> dict[str, object]:
    reading = contents.provenance.reading
    stored = reading.to_json() if reading else {}
    shown = ["id_columns", "item_column", "level_offsets", "tokenizer", "text_prefix", "where"]
    shown += ("embedding_column", "embed", "embedder")
    return {name: stored[name] for name in shown if stored.get(name)}


def verify_checksums(contents: Contents, progress: bool) -> None:
    """Reads every block of a stored index."""
    arrays = contents.arrays().values()
    size = sum(len(array) * array.dtype.itemsize for array in arrays)
    with progress_bar(progress, "verifying", size, "bytes") as bar:
        for array in arrays:
            for start in range(0, len(array), _VERIFY_ENTRIES):
                bar.update(array[start : start + _VERIFY_ENTRIES].nbytes)
