"""How an index was made. Updates follow this record, so that they give what a rebuild would."""

import dataclasses
from typing import TYPE_CHECKING, Any

from static_dist._catalog import ChunkSource, Field, Fields, Reading, fields_of
from static_dist._ids import CatalogWithIds, IdReport

if TYPE_CHECKING:
    import pyarrow  # type: ignore[import-untyped]

VERSION = 3  # of the stored format
LAST_ROW = 2**63 - 1  # row numbers stay below it, so that the next one is an int64 too

IdRange = tuple[int, int]  # the lowest and the highest integer item id


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """An index of format version 1 has only `next_row`, and lacks even that if its build left out rows."""

    version: int = VERSION  # that the index was read in; every write is in the current one
    reading: Reading | None = None  # None if the index was built from arrays
    next_row: int | None = None  # the next added item's number, if items are numbered by row
    id_range: IdRange | None = None  # of the built items, if their ids are integers
    fields: Fields = ()
    id_report: IdReport | None = None  # if the index makes its own IDs

    @property
    def where(self) -> str | None:
        return self.reading.where if self.reading else None

    @classmethod
    def of_catalog(cls, catalog: object, fields: "pyarrow.Table | None") -> "Provenance":
        """What is known before the build, from what a caller gave as the catalog, and some rows' fields."""
        if not isinstance(catalog, ChunkSource):
            return cls(fields=fields_of(fields))
        return cls(
            reading=catalog.reading,
            next_row=catalog.num_rows if catalog.numbered_by_row else None,
            fields=catalog._fields or fields_of(fields),
            id_report=catalog.report if isinstance(catalog, CatalogWithIds) else None,
        )

    def after_build(self, id_range: IdRange | None, has_item_ids: bool) -> "Provenance":
        """The record for a trie that has just been built, or rebuilt."""
        next_row = self.next_row
        if id_range and not has_item_ids:
            next_row = id_range[1] + 1
        return dataclasses.replace(self, version=VERSION, next_row=next_row, id_range=id_range)

    def to_json(self) -> dict[str, Any]:
        return {
            "numbered_by_row": self.next_row is not None,
            "next_row": self.next_row,
            "item_id_type": "string" if self.id_range is None else "integer",
            "item_id_range": self.id_range,
            "reading": None if self.reading is None else self.reading.to_json(),
            "id_report": self.id_report and dataclasses.asdict(self.id_report),
        }

    def fields_to_json(self) -> dict[str, Any]:
        """The manifest has the fields under a key of their own."""
        return {
            field.name: {"number": number, "type": field.type, "expression": field.expression or None}
            for number, field in enumerate(self.fields)
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], fields: dict[str, Any]) -> "Provenance":
        names = sorted(fields, key=lambda name: fields[name]["number"])
        id_range = stored["item_id_range"]
        report = stored.get("id_report")
        return cls(
            id_report=report and IdReport(**report | {"errors": tuple(report["errors"])}),
            reading=None if stored["reading"] is None else Reading.from_json(stored["reading"]),
            next_row=stored["next_row"],
            id_range=None if id_range is None else (id_range[0], id_range[1]),
            fields=tuple(
                Field(name, fields[name]["type"], fields[name]["expression"] or "") for name in names
            ),
        )


def joined_range(*ranges: IdRange | None) -> IdRange | None:
    ends = [end for id_range in ranges if id_range for end in id_range]
    return (min(ends), max(ends)) if ends else None


def fits_64_bits(id_range: IdRange) -> bool:
    """Whether one type, int64 or uint64, holds the whole range."""
    lowest, highest = id_range
    return lowest >= 0 or highest < 2**63
