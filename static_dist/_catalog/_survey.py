"""What one pass over a catalog finds out: its size, the range and spelling of its codes, and any bad row."""

import collections
import itertools

import numpy as np

from static_dist._catalog._reading import Reading
from static_dist._catalog._settings import Conversion
from static_dist._catalog._spelling import Spelling
from static_dist._catalog.formats import FileLayout, Rows
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import NO_VALUES, common_type, settled_type, type_name
from static_dist._catalog.rows._item_ids import as_integers
from static_dist._catalog.rows._ragged import check_id_tokens

_SHOWN_LEVELS = 16
_TELLING_ROWS = 8


class Survey:
    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._end_token = conversion.settings.end_token
        self.num_rows = 0
        self.num_items = 0
        self.vocab_size = conversion.tokenizer.vocab_size if conversion.tokenizer else 1
        self.has_item_ids = False
        self.texts_are_integers = True  # whether the item ids that come as text are integers in every file
        self._descriptions: dict[str, None] = {}  # a set that keeps its order
        self._layout: FileLayout | None = None
        self._spelling = Spelling()
        self._members: collections.Counter[str] = collections.Counter()
        self._field_types: dict[str, str] = {}
        self._missing: collections.Counter[str] = collections.Counter()  # values, in each field
        self._longest = 0  # if IDs vary in length
        self._lowest = np.zeros(0, np.int32)  # at each level, if they do not
        self._highest = np.zeros(0, np.int32)

    def add(self, rows: Rows, has_item_ids: bool) -> None:
        """`has_item_ids` is false if those in the chunk are only row numbers."""
        chunk = rows.chunk
        if len(chunk.ids) and self.num_items and has_item_ids != self.has_item_ids:
            cause = (
                "an item id, but earlier rows have none"
                if has_item_ids
                else "no item id, but earlier rows do"
            )
            raise ValueError(f"{chunk.name(0)}: has {cause}")
        if self.num_items == 0:
            self.has_item_ids = has_item_ids
        self.num_rows += len(rows.kept)
        self.num_items += len(chunk.ids)
        self._descriptions[rows.description] = None
        self._layout = self._layout or rows.layout
        self._spelling.add(rows.tags)
        for bit, (name, _) in enumerate(chunk.subsets, 1):
            assert chunk.sets is not None
            self._members[name] += int(np.count_nonzero(chunk.sets & 1 << bit))
        self._add_fields(chunk)
        if len(chunk.ids) == 0:
            return
        if chunk.item_ids is not None and chunk.item_ids.dtype == object and self.texts_are_integers:
            self.texts_are_integers = rows.untyped and as_integers(chunk.item_ids) is not None
        self.vocab_size = max(self.vocab_size, check_id_tokens(chunk.ids, None, chunk.name))
        if self._end_token is None:
            self._add_ranges(chunk)
        else:
            self._longest = max(self._longest, chunk.ids.shape[1] - 1)

    @property
    def field_types(self) -> dict[str, str]:
        """The type of each field that holds its values in all the files."""
        return {name: settled_type(kind) for name, kind in self._field_types.items()}

    def _add_fields(self, chunk: Chunk) -> None:
        if chunk.fields is None:
            return
        for name, values in zip(chunk.fields.column_names, chunk.fields.columns, strict=True):
            earlier = self._field_types.setdefault(name, NO_VALUES)
            here = type_name(values.type) or NO_VALUES
            if kind := common_type(earlier, here):
                self._field_types[name] = kind
            elif values.null_count < len(values):
                raise ValueError(
                    f"{chunk.name(0)}: the field {name} is {here}, but in earlier files it is {earlier}; give it one "
                    f"type with an expression (--field={name}=EXPRESSION), such as CAST({name} AS VARCHAR)"
                )
            self._missing[name] += values.null_count

    def _add_ranges(self, chunk: Chunk) -> None:
        levels = np.ascontiguousarray(chunk.ids.T, np.int32)
        if len(self._lowest) == 0:
            self._lowest = levels[:, 0].copy()
            self._highest = levels[:, 0].copy()
        if len(levels) != len(self._lowest):
            raise ValueError(
                f"{chunk.name(0)}: has {len(levels)} tokens, but earlier rows have {len(self._lowest)}; "
                "if IDs vary in length, set end_token (--end_token)"
            )
        self._lowest = np.minimum(self._lowest, levels.min(1))
        self._highest = np.maximum(self._highest, levels.max(1))

    def reading(self) -> Reading:
        """Once all rows have been added. Refuses codes that are not spelled as the index's are."""
        like = self._conversion.like
        if like and like.code_formats:
            self._spelling.check_like(like.code_formats)
        return self._conversion.reading(
            self._layout or FileLayout(), self._spelling.formats(), len(self._lowest)
        )

    def __str__(self) -> str:
        lines = [f"Read {self.num_rows:,} rows: {' / '.join(self._descriptions)}."]
        if self._end_token is None:
            ranges = itertools.islice(zip(self._lowest, self._highest, strict=True), _SHOWN_LEVELS)
            lines.append(
                f"Codes at each level: {', '.join(f'{low}-{high}' for low, high in ranges) or 'none'}."
            )
        else:
            lines.append(f"IDs have up to {self._longest} tokens before the end token, {self._end_token}.")
        if formats := self._spelling.formats():
            lines.append(f"Codes are spelled {' '.join(formats[:_SHOWN_LEVELS])}.")
        ranges_rise = len(self._lowest) > 1 and (self._lowest[2:] > self._highest[1:-1]).all()
        # A few rows rise by chance, and the offsets of added rows are the index's.
        can_tell = self.num_items >= _TELLING_ROWS and self._conversion.like is None
        if can_tell and ranges_rise and self._lowest[-1] > self._highest[0]:
            lines.append(
                "Each level has a range of its own. If those are a model's tokens, set level_offsets."
            )
        if self.num_items < self.num_rows:
            lines.append(f"Kept {self.num_items:,} of {self.num_rows:,} rows.")
        lines += [f"Subset {name}: {count:,} rows." for name, count in self._members.items()]
        for name, kind in self.field_types.items():
            missing = f", missing in {self._missing[name]:,} rows" if self._missing[name] else ""
            lines.append(f"Field {name}: {kind}{missing}.")
        return "\n".join(lines)
