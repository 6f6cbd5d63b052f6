"""All that a request asks of items but its exclusions, checked."""

import dataclasses
import hashlib
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from static_dist._base import check_integer
from static_dist._catalog import possible_item_ids
from static_dist._index._contents import Contents
from static_dist._index.rules._formula import Formula, make_formulas

MAX_ALLOW = 1_000_000


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """An item is allowed if it passes every part."""

    subset_bits: tuple[int, ...] = ()  # the bits of `item_sets` that it must have, ascending
    where: Formula | None = None
    boost: Formula | None = None
    allow: np.ndarray | None = None  # item ids, ascending
    prefix: tuple[int, ...] = ()

    @classmethod
    def checked(
        cls,
        contents: Contents,
        *,
        subset: object = None,
        where: object = None,
        boost: object = None,
        values: object = None,
        allow: object = None,
        prefix: object = None,
    ) -> "Rule":
        """From what a caller gave for one request. It reads no item, and each error begins with the key."""
        condition, number = make_formulas(contents, where, boost, values)
        return cls(
            subset_bits=() if subset is None else _subset_bits(contents, subset),
            where=condition,
            boost=number,
            allow=None if allow is None else _allowed_ids(contents, allow),
            prefix=() if prefix is None else _checked_prefix(contents, prefix),
        )

    @property
    def is_stored(self) -> bool:
        """Whether it is one subset at most, for which the index's edges already have a bit."""
        has_more = self.where or self.boost or self.prefix or self.allow is not None
        return len(self.subset_bits) <= 1 and not has_more

    @property
    def fields(self) -> list[str]:
        return [name for formula in (self.where, self.boost) if formula for name in formula.fields]

    def digest(self) -> bytes:
        formulas = [formula and formula.key for formula in (self.where, self.boost)]
        digest = hashlib.sha256(repr((self.subset_bits, formulas, self.prefix, self.allow is None)).encode())
        if self.allow is not None:
            is_text = self.allow.dtype == object
            digest.update(self.allow.dtype.str.encode())
            digest.update(repr(self.allow.tolist()).encode() if is_text else self.allow.tobytes())
        return digest.digest()


def _subset_bits(contents: Contents, subset: object) -> tuple[int, ...]:
    names: Sequence[Any] = subset if isinstance(subset, list | tuple) else [subset]
    return tuple(sorted({contents.outline.subset_bit(name) for name in names}))


def _allowed_ids(contents: Contents, allow: object) -> np.ndarray:
    if isinstance(allow, Sized) and len(allow) > MAX_ALLOW:
        raise ValueError(f"allow: a request can name at most {MAX_ALLOW:,} items, not {len(allow):,}")
    item_ids = possible_item_ids("allow", allow, contents.item_id_dtype)
    return np.array(sorted(item_ids.tolist()), object) if item_ids.dtype == object else np.sort(item_ids)


def _checked_prefix(contents: Contents, prefix: object) -> tuple[int, ...]:
    outline = contents.outline
    codes = np.asarray(prefix).tolist() if hasattr(prefix, "__array__") else prefix
    if isinstance(codes, str | bytes) or not isinstance(codes, Sequence):
        raise ValueError(f"prefix must be a list of codes, not {prefix!r:.60}")
    if len(codes) > outline.length:
        raise ValueError(
            f"prefix has {len(codes):,} codes, and the index's IDs have {outline.length} at most"
        )
    return tuple(
        check_integer(f"prefix[{level}]", code, 0, outline.vocab_size - 1) for level, code in enumerate(codes)
    )
