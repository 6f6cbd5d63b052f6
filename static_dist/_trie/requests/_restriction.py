"""A batch's rules: from the arguments of `restrict` to prepared requests, and from those to what the devices need."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from static_dist._base import WORD_BITS, DamagedIndexError
from static_dist._index import RuleEvaluator
from static_dist._trie._batch_rules import BatchRules, EdgeValues, LoweredBoosts, RuleCapacity, RuleValues
from static_dist._trie.requests._prepared import (
    MAX_EXCLUDE,
    Limits,
    PreparedRules,
    RequestError,
    RequestRules,
    RuleKinds,
    prepare,
)

_CAPACITIES = (128, 1024, MAX_EXCLUDE)  # of the exclusion table; few, so that few programs are compiled
_LEADING_KEY = re.compile(r"^(exclude|where|boost|values|allow|prefix)\b")


def prepare_batch(
    evaluator: RuleEvaluator, arguments: Mapping[str, Sequence[object] | None], limits: Limits
) -> list[PreparedRules]:
    """From the lists that `restrict` was given, by their names. An error says which request is at fault."""
    given = {name: entries for name, entries in arguments.items() if entries is not None}
    requests = []
    for number in range(_batch_size(given)):
        own = {name: entries[number] for name, entries in given.items()}
        exclude = own.pop("exclude", None)
        subset = own.pop("subsets", None)
        try:
            requests.append(
                RequestRules.checked(evaluator.contents, exclude, limits.max_exclude, subset=subset, **own)
            )
        except DamagedIndexError:
            raise
        except ValueError as error:
            raise _numbered(error, number) from None
    try:
        return prepare(evaluator, requests, limits)
    except RequestError as error:
        raise _numbered(error, error.request) from None


def _numbered(error: ValueError, request: int) -> ValueError:
    return ValueError(_LEADING_KEY.sub(rf"\1[{request}]", str(error)))


def _batch_size(given: Mapping[str, object]) -> int:
    sizes = set()
    for name, entries in given.items():
        if isinstance(entries, str) or not isinstance(entries, Sequence | np.ndarray) or len(entries) == 0:
            raise ValueError(f"{name} must be a list with one entry for each request, not {entries!r:.60}")
        sizes.add(len(entries))
    if len(sizes) != 1:
        raise ValueError(
            "restrict takes at least one kind of rule, and each as a list with one entry for each request"
        )
    return sizes.pop()


def fits(requests: Sequence[PreparedRules], capacity: RuleCapacity) -> bool:
    """Whether the devices have a slot for each different rule."""
    filters = {request.values[0].key: request.is_boosted for request in requests if request.is_filtered}
    return len(filters) <= capacity.filters and sum(filters.values()) <= capacity.boosts


def batch_rules(
    requests: Sequence[PreparedRules], kinds: RuleKinds, *, mask_words: int, row_levels: int
) -> BatchRules:
    """For a search that has these kinds, and any more that the requests need."""
    sizes = (kinds.max_exclude, *_CAPACITIES) if kinds.max_exclude else _CAPACITIES
    max_exclude = next(size for size in sizes if size >= max(request.exclusion_size for request in requests))
    kinds = RuleKinds.union([kinds, *(request.kinds for request in requests)])
    closed_rows = None
    closed_edges = None
    lowered = None
    if kinds.exclude:
        closed_rows, closed_edges = _closed_tables(requests, max_exclude, mask_words)
    if kinds.exclude and kinds.boosts:
        lowered = _lowered_table(requests, max_exclude * row_levels)
    return BatchRules(
        subset_bits=np.array([each.subset_bit for each in requests], np.int32) if kinds.subsets else None,
        closed_rows=closed_rows,
        closed_edges=closed_edges,
        filters=[_filter(request) for request in requests] if kinds.filters else None,
        boosts=[_boost(request) for request in requests] if kinds.boosts else None,
        lowered=lowered,
    )


def _filter(request: PreparedRules) -> RuleValues | None:
    return tuple(EdgeValues(each.key, each.edge_bits) for each in request.values) or None


def _boost(request: PreparedRules) -> RuleValues | None:
    boosts = (
        EdgeValues(each.key, each.edge_boosts) for each in request.values if each.edge_boosts is not None
    )
    return tuple(boosts) or None


def _closed_tables(
    requests: Sequence[PreparedRules], capacity: int, mask_words: int
) -> tuple[np.ndarray, np.ndarray]:
    """uint32 [B, capacity, 2] and [B, capacity, mask_words], with zeros in the entries that are not used."""
    links = np.zeros((len(requests), capacity), np.uint64)
    bits = np.zeros((len(requests), capacity, mask_words), np.uint32)
    for number, request in enumerate(requests):
        if request.exclusions:
            closed = request.exclusions.closed
            rows, entries = np.unique(closed.rows, return_inverse=True)
            links[number, : len(rows)] = rows
            word, bit = np.divmod(closed.ranks, WORD_BITS)
            np.bitwise_or.at(bits[number], (entries, word), np.uint32(1) << bit.astype(np.uint32))
    return links[..., None].view(np.uint32), bits


def _lowered_table(requests: Sequence[PreparedRules], capacity: int) -> LoweredBoosts:
    shape = (len(requests), capacity)
    table = LoweredBoosts(
        rows=np.zeros(shape, np.uint64), ranks=np.zeros(shape, np.int32), boosts=np.zeros(shape, np.float32)
    )
    for number, request in enumerate(requests):
        if request.exclusions:
            lowered = request.exclusions.lowered
            table.rows[number, : len(lowered)] = lowered.rows
            table.ranks[number, : len(lowered)] = lowered.ranks
            table.boosts[number, : len(lowered)] = lowered.values
    return table
