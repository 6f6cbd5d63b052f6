"""Tables of who had which item, and when. They are opened as a catalog's tables are."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist._catalog.formats._columns import refuse_floats
from static_dist._catalog.formats._files import CatalogFile, Paths, find_files
from static_dist._catalog.formats._options import ReadOptions
from static_dist._catalog.formats._readers import open_keyed_table
from static_dist._catalog.formats._table import Table
from static_dist._catalog.formats._table_rows import is_blank, item_array, select_item
from static_dist._catalog.formats._typing import NUMBER
from static_dist._catalog.rows._fields import arrow, one_array
from static_dist._sql import literal, quoted, utc_time

# If no column has the name on the left, it is the only one that matches.
_USUAL_NAMES = {
    "user": r"(user|customer|visitor|reviewer)[ _-]?(id)?|uid",
    "item": r"(item|product|article|movie)[ _-]?(id)?|sku|asin|iid",
    "time": r".*(time|timestamp|date)|ts|.*[ _]at",
}


@dataclasses.dataclass(frozen=True)
class Interactions:
    """Rows that stand by user, and each user's from the oldest. Those of one time keep the files' order.

    Attributes:
      users: int [rows], places in `user_ids`.
      items: int [rows], places in `item_ids`.
    """

    users: np.ndarray
    items: np.ndarray
    user_ids: list[str]
    item_ids: list[str]


def read_interactions(
    paths: Paths, columns: Mapping[str, str], *, time_format: str | None = None, skip_lines: int | None = None
) -> Interactions:
    """A row that stands twice, as in exports that overlap, counts once.

    Args:
      paths: files or globs.
      columns: the names that the caller gave for "user", "item" and "time".
      time_format: as for `strptime`, where times are neither numbers nor written from the year on.
      skip_lines: the lines above a CSV file's header; by default detected.
    """
    parts = []
    by_kind: dict[str, CatalogFile] = {}
    for file in find_files(paths):
        if not file.path.stat().st_size:  # such as the log of a quiet day
            continue
        with open_keyed_table(file, ReadOptions(header=True, skip_lines=skip_lines)) as (table, _):
            if any(table.sample.values()):
                names = {role: _column(table, role, columns.get(role)) for role in _USUAL_NAMES}
                kind, time = _time(table, names["time"], time_format)
                by_kind[kind] = file
                parts.append(_rows(table, names, kind, time))
    if not parts:
        raise ValueError("the files have no interactions")
    if len(by_kind) > 1:
        raise ValueError(
            f"the times are numbers in {by_kind['number'].path} and dates in {by_kind['date'].path}, "
            "so they cannot be put in order; write them in one way"
        )
    rows = arrow().concat_tables(parts)
    users, items = (one_array(rows[role]).dictionary_encode() for role in ("user", "item"))
    keys = np.stack([users.indices.to_numpy(), rows["time"].to_numpy(), items.indices.to_numpy()], axis=1)
    by_all = np.lexsort(keys.T)
    is_repeat = (np.diff(keys[by_all], axis=0) == 0).all(1)
    keys = np.delete(keys, by_all[1:][is_repeat], axis=0)
    keys = keys[np.lexsort((keys[:, 1], keys[:, 0]))].T
    return Interactions(
        keys[0].astype(np.int32),
        keys[2].astype(np.int32),
        users.dictionary.to_pylist(),
        items.dictionary.to_pylist(),
    )


def _column(table: Table, role: str, given: str | None) -> str:
    if given:
        return table.column(given)
    likely = [name for name in table.types if re.fullmatch(_USUAL_NAMES[role], name.strip(), re.IGNORECASE)]
    if found := table.find(role) or (len(likely) == 1 and likely[0]):
        return found
    raise ValueError(
        f"{table.path}: {'several columns' if likely else 'no column'} could be the {role}; "
        f"set --{role}_column to one of {', '.join(likely) or table.listed_columns}"
        + (", or --skip_lines if a title stands above the header" if table.dialect and not likely else "")
    )


def _time(table: Table, column: str, time_format: str | None) -> tuple[str, str]:
    """Whether the times are a "number" or a "date", and SQL for each as a number, or NULL if it is none."""
    text = f"trim(CAST({quoted(column)} AS VARCHAR))"
    if time_format is not None and table.declared[column] == "VARCHAR":
        return "date", f"epoch(try_strptime({text}, {literal(time_format)}))"
    if all(re.fullmatch(NUMBER, value.strip()) for value in [*filter(str.strip, table.sample[column])][:1]):
        return "number", f"TRY_CAST({text} AS DOUBLE)"
    return "date", f"epoch({utc_time(text)})"


def _rows(table: Table, names: Mapping[str, str], kind: str, time: str) -> Any:
    """An Arrow table of the user and the item as text, and the time."""
    refuse_floats(table, names["item"])
    selected = {
        "user": f"nullif(trim(CAST({quoted(names['user'])} AS VARCHAR)), '')",
        "item": select_item(table, names["item"]),
        "time": f"CASE WHEN isfinite({time}) THEN {time} END",
        "written": f"CASE WHEN NOT coalesce(isfinite({time}), false) THEN {quoted(names['time'])} END",
        "blank": " AND ".join(map(is_blank, table.types)) if table.dialect else "false",
    }
    listed = ", ".join(f"{sql} AS __{number}" for number, sql in enumerate(selected.values()))
    rows = table.connection.sql(f"SELECT {listed} FROM source").to_arrow_table().rename_columns([*selected])
    filled = np.flatnonzero(~rows["blank"].to_numpy())
    rows = rows.take(filled)

    def name(row: int) -> str:
        return table.row_name(int(filled[row]))

    for role in ("user", "time"):
        for row in np.flatnonzero(rows[role].is_null().to_numpy())[:1].tolist():
            if role == "user" or not (written := str(rows["written"][row].as_py() or "").strip()):
                raise ValueError(f"{name(row)}: has no {role}")
            raise ValueError(
                f"{name(row)}: the time {written!r:.60} is not a {kind}. Times must all be numbers, or dates "
                "such as 2026-04-01 12:30:00; for other dates, give --time_format, such as '%d/%m/%Y %H:%M'"
            )
    items = arrow().array(item_array(one_array(rows["item"]), name)).cast(arrow().large_string())
    return arrow().table({"user": rows["user"].cast(items.type), "item": items, "time": rows["time"]})
