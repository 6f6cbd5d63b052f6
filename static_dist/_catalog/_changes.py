"""Files of item ids and new values, as the arguments of an update."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import RowName
from static_dist._catalog._reading import HasReading
from static_dist._catalog.formats import (
    FileLayout,
    Options,
    Paths,
    changes_in,
    find_files,
)
from static_dist._catalog.rows._fields import as_fields, field_columns, like_fields
from static_dist._sql import column_names


@dataclasses.dataclass
class Changes:
    """Item ids are keys as text, since 7 and "7" name the same item."""

    values: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # by field, then by item id
    members: dict[str, dict[str, bool]] = dataclasses.field(
        default_factory=dict
    )  # by subset, then by item id

    def moves(self, is_member: bool) -> dict[str, list[str]]:
        """For each subset, the items that join it, or those that leave it."""
        return {
            name: [item_id for item_id, verdict in verdicts.items() if verdict == is_member]
            for name, verdicts in self.members.items()
        }


def read_changes(
    paths: Paths,
    like: HasReading,
    conditions: Mapping[str, str],
    *,
    fields: Sequence[str] | Mapping[str, str] | None = None,
    item_column: str | None = None,
    item_first: bool | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
) -> Changes:
    """Reads the index's fields that the files have, and the verdicts of those of its subsets' `conditions`.

    The keywords are `read_catalog`'s. With `fields`, just those are read.
    """
    given = as_fields(fields or ())
    names = {field.name.casefold() for field in given}
    wanted = like_fields(given, like._stored_fields)
    options = Options(
        item_column=item_column,
        item_first=item_first,
        header=header,
        skip_lines=skip_lines,
        subsets=conditions,
        fields=tuple(field for field in wanted if not given or field.name.casefold() in names),
        stored_fields=wanted,
        stored=like._reading or FileLayout(),
    )
    changes = Changes()
    for file in find_files(paths):
        for chunk in changes_in(file, options, chosen=bool(given)):
            assert chunk.item_ids is not None
            item_ids = list(map(str, chunk.item_ids.tolist()))
            for name, values in ({} if chunk.fields is None else chunk.fields.to_pydict()).items():
                _note(changes.values.setdefault(name, {}), item_ids, values, chunk.name, f"value of {name}")
            for bit, (name, _) in enumerate(chunk.subsets, 1):
                verdicts = (np.asarray(chunk.sets) >> bit & 1 == 1).tolist()
                _note(
                    changes.members.setdefault(name, {}),
                    item_ids,
                    verdicts,
                    chunk.name,
                    f"verdict for {name}",
                )
    _check_verdicts(changes, options)
    return changes


def _check_verdicts(changes: Changes, options: Options) -> None:
    """An update leaves a subset with verdicts to its caller, so they must cover every item that could move."""
    for subset, verdicts in changes.members.items():
        for field in options.fields:
            unjudged = changes.values.get(field.name, {}).keys() - verdicts.keys()
            if unjudged and field_columns(field) & column_names(options.subsets[subset]):
                raise ValueError(
                    f"only some of the files that set {field.name} have all the columns of the subset {subset}; "
                    "apply them in separate updates"
                )


def _note(found: dict[str, Any], item_ids: list[str], values: list[Any], name: RowName, what: str) -> None:
    for row, (item_id, value) in enumerate(zip(item_ids, values, strict=True)):
        if found.setdefault(item_id, value) != value:
            raise ValueError(
                f"{name(row)}: gives the item {item_id!r:.60} another {what} than an earlier row does; keep one of them"
            )
