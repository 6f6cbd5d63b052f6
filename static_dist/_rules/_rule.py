"""All that a request asks of items, checked. Nothing here reads an item."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

from static_dist import _sql
from static_dist._base import DamagedIndexError, check_integer, clock_minute, shared_minute, stopped_clock
from static_dist._catalog import follows_clock, possible_item_ids
from static_dist._index import Contents

MAX_ALLOW = 1_000_000
MAX_EXCLUDE = 8192
_LEADING_KEY = re.compile(r"^(exclude|where|boost|values|allow|prefix)\b")

_Each = TypeVar("_Each")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    """An item is allowed if it passes every part. The expressions name fields as the index spells them."""

    subset_bits: tuple[int, ...] = ()  # the bits of `item_sets` that it must have, ascending
    where: _sql.Expression | None = None
    boost: _sql.Expression | None = None
    allow: np.ndarray | None = None  # item ids, ascending
    prefix: tuple[int, ...] = ()
    exclude: np.ndarray | None = None  # the item ids that the index may have
    exclude_count: int = 0  # as it was given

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
        exclude: object = None,
        max_exclude: int = MAX_EXCLUDE,
    ) -> "Rule":
        """From what a caller gave for one request, at the time of `clock_minute`. Each error begins with the key."""
        given = {} if values is None else _sql.checked_values(values)
        minute = clock_minute()
        condition, number = (
            None
            if text is None
            else _over_fields(contents, _sql.checked(key, text).with_values(given), minute)
            for key, text in (("where", where), ("boost", boost))
        )
        for name in given:
            if not any(each and name in each.values for each in (condition, number)):
                raise ValueError(f"values has {name!r:.60}, but neither where nor boost uses ${name:.60}")
        count = len(exclude) if isinstance(exclude, Sized) and getattr(exclude, "ndim", None) != 0 else 0
        if count > max_exclude:
            raise ValueError(f"exclude: a request can exclude at most {max_exclude:,} items, not {count:,}")
        subset_bits = []
        for bit in () if subset is None else _subset_bits(contents, subset):
            sql = contents.outline.subsets[bit - 1][1]
            if follows_clock(sql, contents.provenance.fields):  # so its stored bits are out of date
                own = _over_fields(contents, _sql.of_subset(sql), minute)
                condition = condition.joined(own) if condition else own
            else:
                subset_bits.append(bit)
        return cls(
            subset_bits=tuple(subset_bits),
            where=condition,
            boost=number,
            allow=None if allow is None else _allowed_ids(contents, allow),
            prefix=() if prefix is None else _checked_prefix(contents, prefix),
            exclude=None
            if exclude is None
            else possible_item_ids("exclude", exclude, contents.item_id_dtype),
            exclude_count=count,
        )

    @property
    def is_stored(self) -> bool:
        """Whether it is one subset at most, for which the index's edges already have a bit."""
        has_more = self.where or self.boost or self.prefix or self.allow is not None
        return len(self.subset_bits) <= 1 and not has_more

    @property
    def reads_clock(self) -> bool:
        return any(each.reads_clock for each in (self.where, self.boost) if each)

    @property
    def fields(self) -> list[str]:
        return [name for each in (self.where, self.boost) if each for name in each.columns]

    @functools.cached_property
    def digest(self) -> bytes:
        """Of all but the exclusions, so that requests which differ only in those share their values."""
        keys = [each and each.key for each in (self.where, self.boost)]
        digest = hashlib.sha256(repr((self.subset_bits, keys, self.prefix, self.allow is None)).encode())
        if self.allow is not None:
            is_text = self.allow.dtype == object
            digest.update(self.allow.dtype.str.encode())
            digest.update(repr(self.allow.tolist()).encode() if is_text else self.allow.tobytes())
        return digest.digest()


def exclusion_limit(max_exclude: int | None) -> int:
    return MAX_EXCLUDE if max_exclude is None else check_integer("max_exclude", max_exclude, 1, MAX_EXCLUDE)


def checked_batch(
    contents: Contents, arguments: Mapping[str, Any], max_exclude: int, is_shared: bool
) -> list[Rule]:
    """From the lists that `restrict` was given, by their names. `is_shared` says that other processes have them too."""
    given = {name: entries for name, entries in arguments.items() if entries is not None}
    for name, entries in given.items():
        if isinstance(entries, str) or not isinstance(entries, Sequence | np.ndarray) or len(entries) == 0:
            raise ValueError(f"{name} must be a list with one entry for each request, not {entries!r:.60}")
    if len(set(map(len, given.values()))) != 1:
        raise ValueError(
            "restrict takes at least one kind of rule, and each as a list with one entry for each request"
        )
    keys = ["subset" if name == "subsets" else name for name in given]
    requests = [dict(zip(keys, entries, strict=True)) for entries in zip(*given.values(), strict=True)]

    def checked_at(minute: int) -> list[Rule]:
        with stopped_clock(minute):
            return numbered(Rule.checked(contents, **own, max_exclude=max_exclude) for own in requests)

    rules = checked_at(clock_minute())
    return checked_at(shared_minute()) if is_shared and any(rule.reads_clock for rule in rules) else rules


def numbered(results: Iterable[_Each]) -> list[_Each]:
    """What some work yields for each request of a batch. Its error says which request is at fault."""
    found: list[_Each] = []
    try:
        found.extend(results)
    except DamagedIndexError:
        raise
    except ValueError as error:
        raise ValueError(_LEADING_KEY.sub(rf"\1[{len(found)}]", str(error))) from None
    return found


def _over_fields(contents: Contents, expression: _sql.Expression, minute: int) -> _sql.Expression:
    if expression.reads_clock:
        expression = expression.at(minute, [field.name.casefold() for field in contents.provenance.fields])
    fields = set()
    for name in expression.columns:
        try:
            fields.update(contents.check_fields([name]))
        except ValueError as error:
            raise ValueError(f"{expression.argument}: {error}") from None
    return dataclasses.replace(expression, columns=tuple(sorted(fields)))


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
