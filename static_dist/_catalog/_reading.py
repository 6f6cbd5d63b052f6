"""The choices that decide which IDs a catalog's rows become, and the record of them that an index keeps.

A caller's choices are completed from that record, so that later files are read in the same way.
"""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from static_dist._base import MAX_VOCAB_SIZE, check_end_token, check_integer, is_integer
from static_dist._catalog.formats import FileLayout, ReadOptions, TextEncoder
from static_dist._catalog.rows._chunks import Chunk
from static_dist._catalog.rows._fields import Fields
from static_dist._catalog.rows._ragged import Ragged
from static_dist._hub import Tokenizer, load_tokenizer, matching_tokenizer, tokenizer_digest

_LARGEST_PACKED = 2**53  # a table's numbers pass through float64
NO_CODEBOOKS = (
    "the index was built from a catalog that had IDs, so it cannot make any; give added rows their IDs"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading(FileLayout):
    """How a catalog was read: its first file's layout, and the arguments of `read_catalog` that decide its IDs.

    Attributes:
      tokenizer: a model's name on the hub, or an absolute path.
      tokenizer_digest: identifies the tokenizer by its contents, wherever it is kept.
      level_offsets: one for each level, or none at all.
      code_formats: for each level, how a code was spelled: a `str.format` template, such as "<a_{}>" or
        "<a_{:03d}>", of the number in the file. None for bare numbers, for text, and for irregular spellings.
      where: the condition that the rows had to meet, and that later ones must meet too.
      embedder: as `tokenizer`. In an index, a name on the hub ends in `@` and its commit.
      embedder_digest: in an index, identifies the embedder by its files.
      dimensions: of the vectors. An index has this if, and only if, it makes its own IDs.
    """

    tokenizer: str | None = None
    tokenizer_digest: str | None = None
    text_prefix: str = ""
    allow_unknown: bool = False
    end_token: int | None = None
    level_offsets: tuple[int, ...] = ()
    codebook_sizes: tuple[int, ...] = ()
    code_formats: tuple[str, ...] | None = None
    where: str | None = None
    embedding_column: str | None = None
    embed: tuple[str, ...] = ()
    embedder: str | None = None
    embedder_digest: str | None = None
    dimensions: int | None = None

    def spell(self, level: int, code: int) -> str:
        """The token, such as "<b_7>", that the catalog would write for this code of the index."""
        if self.code_formats is None:
            raise ValueError("the catalog did not spell its codes as tokens, such as <a_12>")
        if level >= len(self.code_formats) and len(set(self.code_formats)) > 1:
            raise ValueError(f"the catalog spelled only {len(self.code_formats)} levels")
        template = self.code_formats[min(level, len(self.code_formats) - 1)]
        return template.format(code + (self.level_offsets[level] if self.level_offsets else 0))

    def to_json(self) -> dict[str, Any]:
        """A dictionary for `json.dumps`."""
        fields = dataclasses.asdict(self)
        return {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Reading":
        """The inverse of `to_json`."""
        known = {field.name for field in dataclasses.fields(cls)}
        if not isinstance(fields, dict) or not known.issuperset(fields):
            raise ValueError(f"not a record of how a catalog was read: {fields!r:.200}")
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()
        }
        return cls(**values)

    def load_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that was used, if any. It must still be where it was, and unchanged."""
        if self.tokenizer is None:
            return None
        try:
            tokenizer = matching_tokenizer(self.tokenizer, self.end_token, self.tokenizer_digest)
        except ValueError as error:
            raise ValueError(
                f"the index's tokenizer cannot be loaded, so set tokenizer to a copy of it: {error}"
            ) from None
        if tokenizer is None:
            raise ValueError(
                f"the tokenizer {self.tokenizer} has changed since the index was built; "
                "set tokenizer to a copy of the old one, or build the index again"
            )
        return tokenizer


class HasReading(Protocol):
    """An index, as this layer sees one."""

    @property
    def reading(self) -> Reading | None: ...

    @property
    def stored_fields(self) -> Fields: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """As in `read_catalog`. A field at its default here is one that the caller left open."""

    tokenizer: str | None = None
    text_prefix: str = ""
    allow_unknown: bool = False
    end_token: int | None = None
    level_offsets: tuple[int, ...] | None = None  # one for all levels, or one for each
    codebook_sizes: tuple[int, ...] = ()
    embedding_column: str | None = None
    embed: tuple[str, ...] = ()
    embedder: str | None = None

    @classmethod
    def of(
        cls,
        *,
        tokenizer: str | os.PathLike[str] | None,
        text_prefix: str,
        allow_unknown: bool,
        end_token: int | None,
        level_offsets: int | Sequence[int] = 0,
        codebook_sizes: Sequence[int] = (),
        embedding_column: str | None = None,
        embed: str | Sequence[str] = (),
        embedder: str | os.PathLike[str] | None = None,
    ) -> "Settings":
        """From a caller's arguments, which are checked."""
        if not isinstance(tokenizer, str | os.PathLike | None):
            raise ValueError(
                f"tokenizer must be a model's name or a tokenizer.json, not {type(tokenizer).__name__}"
            )
        if not isinstance(text_prefix, str):
            raise ValueError(f"text_prefix must be text, not {text_prefix!r:.60}")
        offsets = _integers("level_offsets", level_offsets, 0, 2**62)
        sizes = _integers("codebook_sizes", codebook_sizes, 1, MAX_VOCAB_SIZE)
        if len(sizes) == 1 or math.prod(sizes) > _LARGEST_PACKED:
            raise ValueError(
                f"codebook_sizes must be one for each level, with a product of at most 2**53, not {sizes}"
            )
        if embedding_column and embed:
            raise ValueError("give only one of embedding_column and embed")
        return cls(
            tokenizer=lasting_name(tokenizer),
            text_prefix=text_prefix,
            allow_unknown=bool(allow_unknown),
            end_token=check_end_token(end_token),
            level_offsets=None if is_integer(level_offsets) and offsets == (0,) else offsets,
            codebook_sizes=sizes,
            embedding_column=embedding_column or None,
            embed=(embed,) if isinstance(embed, str) else tuple(embed),
            embedder=lasting_name(embedder),
        )

    @property
    def has_content(self) -> bool:
        return bool(self.embedding_column or self.embed)

    def resolve(self, like: Reading | None) -> "Conversion":
        """Loads the tokenizer. With `like`, it fills in what is open, and refuses what would give other IDs."""
        settings = self if like is None else self._completed(like)
        if settings.embedder and not settings.has_content:
            raise ValueError("embedder needs embed, which names the columns of text")
        for name in ("tokenizer", "end_token", "level_offsets", "codebook_sizes"):
            if settings.has_content and getattr(settings, name) not in (None, ()):
                raise ValueError(f"{name} is for a catalog that has IDs, and these are made from its rows")
        tokenizer = None
        if self.tokenizer is not None:
            tokenizer = load_tokenizer(self.tokenizer, settings.end_token)
        if self.tokenizer is not None and like and like.tokenizer:
            tokenizer = matching_tokenizer(self.tokenizer, settings.end_token, like.tokenizer_digest)
            if tokenizer is None:
                raise ValueError(
                    f"the tokenizer {self.tokenizer} differs from the one that the index was built with "
                    f"(then at {like.tokenizer}), so it would give other IDs; use that one, or build the index again"
                )
        elif self.tokenizer is None and like:
            tokenizer = like.load_tokenizer()
        if tokenizer:
            settings = dataclasses.replace(settings, end_token=tokenizer.end_token)
        elif settings.text_prefix or settings.allow_unknown:
            raise ValueError(
                f"{'text_prefix' if settings.text_prefix else 'allow_unknown'} needs a tokenizer"
            )
        if settings.end_token is not None and (any(settings.level_offsets or ()) or settings.codebook_sizes):
            raise ValueError("level_offsets, codebook_sizes and drop_padding are for IDs of one length")
        return Conversion(given=self, settings=settings, tokenizer=tokenizer, like=like)

    def _completed(self, like: Reading) -> "Settings":
        if like.dimensions:
            source = self if self.has_content else like
            if not (source.embedding_column or source.embed):
                raise ValueError("the index makes its own IDs, so set embedding_column or embed")
            return dataclasses.replace(self, embedding_column=source.embedding_column, embed=source.embed)
        if self.has_content or self.embedder:
            raise ValueError(NO_CODEBOOKS)
        if self.tokenizer and not like.tokenizer and (like.end_token is None or like.code_formats):
            raise _contradiction("tokenizer", self.tokenizer, None)
        if self.end_token not in (None, like.end_token):
            raise _contradiction("end_token", self.end_token, like.end_token)
        if like.tokenizer and self.text_prefix not in ("", like.text_prefix):
            raise _contradiction("text_prefix", self.text_prefix, like.text_prefix)
        if self.level_offsets is not None and _shortest(self.level_offsets) != _shortest(like.level_offsets):
            raise _contradiction("level_offsets", list(self.level_offsets), list(like.level_offsets) or None)
        if like.codebook_sizes and self.codebook_sizes not in ((), like.codebook_sizes):
            raise _contradiction("codebook_sizes", list(self.codebook_sizes), list(like.codebook_sizes))
        return Settings(
            tokenizer=self.tokenizer or like.tokenizer,
            text_prefix=self.text_prefix or like.text_prefix,
            allow_unknown=self.allow_unknown or like.allow_unknown,
            end_token=like.end_token,
            level_offsets=like.level_offsets,
            codebook_sizes=self.codebook_sizes or like.codebook_sizes,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversion:
    """Settings with nothing left open, and their tokenizer."""

    given: Settings
    settings: Settings
    tokenizer: Tokenizer | None
    like: Reading | None

    def completed(self, options: ReadOptions) -> ReadOptions:
        """The caller's options for the readers, with what follows from the settings."""
        settings = self.settings
        stored = self.like or FileLayout()
        was_numbered = options.item_column is None and stored.item_column == ""
        encoder = None
        if self.tokenizer:
            encoder = TextEncoder(self.tokenizer, settings.text_prefix, settings.allow_unknown)
        return dataclasses.replace(
            options,
            item_column="" if was_numbered else options.item_column,
            embedding_column=settings.embedding_column,
            embed=settings.embed,
            embed_is_stored=not self.given.embed,
            dimensions=self.like.dimensions if self.like else None,
            end_token=settings.end_token,
            packed=bool(settings.codebook_sizes),
            encoder=encoder,
            takes_numbers=self.given.tokenizer is None,
            stored=stored,
        )

    def unpacked(self, chunk: Chunk) -> Chunk:
        """Splits IDs that are one number into codes, the first of which is the most significant."""
        sizes = self.settings.codebook_sizes
        if not sizes or len(chunk.ids) == 0 or chunk.ids.shape[1] == len(sizes):
            return chunk
        numbers = chunk.ids[:, 0]
        wrong = (numbers < 0) | (numbers >= math.prod(sizes)) | (numbers % 1 != 0)
        if wrong.any() or chunk.ids.shape[1] > 1:
            row = int(wrong.argmax())
            raise ValueError(
                f"{chunk.name(row)}: {chunk.ids[row].tolist()} is not one number that packs codes "
                f"of codebook_sizes={list(sizes)}"
            )
        return dataclasses.replace(
            chunk, ids=np.stack(np.unravel_index(numbers.astype(np.int64), sizes), axis=1)
        )

    def without_offsets(self, chunk: Chunk) -> Chunk:
        offsets = self.settings.level_offsets
        if not offsets or not any(offsets) or len(chunk.ids) == 0:
            return chunk
        length = chunk.ids.shape[1]
        if len(offsets) not in (1, length):
            if self.like:
                raise ValueError(
                    f"{chunk.name(0)}: has {length} tokens, but the index's IDs have {len(offsets)}"
                )
            raise ValueError(f"level_offsets must be one integer, or one for each of the {length} levels")
        ids = chunk.ids - np.array(offsets, np.int64)
        if (ids < 0).any():
            row = int((ids < 0).any(1).argmax())
            whose = f"the index's level_offsets, {list(offsets)}" if self.like else "level_offsets"
            raise ValueError(
                f"{chunk.name(row)}: {chunk.ids[row].tolist()} lies below {whose}; "
                "if it is a padding row, set drop_padding"
            )
        return dataclasses.replace(chunk, ids=ids)

    def readable_codes(self, ids: np.ndarray | Ragged) -> Ragged:
        """`unpacked` and `without_offsets` for rows that may be bad. Those end up with no tokens, or negative ones."""
        ids = Ragged.of_table(ids)
        sizes = self.settings.codebook_sizes
        if sizes and ids.sizes.max(initial=0) < len(sizes):
            numbers = ids.columns(0, 1)[:, 0].astype(np.int64)
            is_packed = (ids.sizes == 1) & (numbers >= 0) & (numbers < math.prod(sizes))
            codes = np.stack(np.unravel_index(numbers[is_packed], sizes), axis=1)
            ids = Ragged.unchecked(codes.ravel(), is_packed * len(sizes))
        offsets = np.array(self.settings.level_offsets or (0,))
        levels = np.arange(ids.sizes.sum()) - np.repeat(ids.sizes.cumsum() - ids.sizes, ids.sizes)
        return Ragged.unchecked(ids.flat() - offsets.take(levels, mode="clip"), ids.sizes)

    def reading(self, layout: FileLayout, code_formats: tuple[str, ...] | None, length: int) -> Reading:
        offsets = self.settings.level_offsets or ()
        offsets = (offsets * length if len(offsets) == 1 else offsets) if any(offsets) else ()
        given = dataclasses.asdict(layout) | dataclasses.asdict(self.settings)
        given["level_offsets"] = offsets
        digest = tokenizer_digest(self.tokenizer) if self.tokenizer else None
        return Reading(tokenizer_digest=digest, code_formats=code_formats, **given)


def lasting_name(model: str | os.PathLike[str] | None) -> str | None:
    """A name that finds it from any working directory."""
    return None if model is None else os.path.abspath(model) if Path(model).exists() else str(model)


def _integers(name: str, values: object, low: int, high: int) -> tuple[int, ...]:
    return tuple(check_integer(name, value, low, high) for value in np.array(values, object).ravel())


def _shortest(offsets: tuple[int, ...]) -> tuple[int, ...]:
    """One offset, if all levels have the same."""
    return offsets if len(set(offsets)) > 1 else offsets[:1] or (0,)


def _contradiction(name: str, given: object, stored: object) -> ValueError:
    built = f"without {name}" if stored is None else f"with {name}={stored!r}"
    return ValueError(
        f"{name}={given!r} would give other IDs than the index has, which was built {built}; "
        "leave it out, or build the index again"
    )
