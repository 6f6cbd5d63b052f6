"""Sharded constrained decoding for generative retrieval."""

from static_dist._base import DamagedIndexError
from static_dist._catalog import Catalog, read_catalog
from static_dist._constraint import Constraint, ReasoningConstraint, intersect, reason_first
from static_dist._index import (
    Index,
    IndexSummary,
    build_index,
    build_index_on_disk,
    compact_index,
    load_index,
    make_token_map,
    update_index,
)
from static_dist._search import (
    Beams,
    SampleResult,
    ScoreResult,
    SearchResult,
    StepFunction,
    beam_search,
    extend_beams,
    finish_beams,
    make_reorder,
    sample,
    score,
    start_beams,
)
from static_dist._trie import IndexConstraint

__all__ = [
    "Beams",
    "Catalog",
    "Constraint",
    "DamagedIndexError",
    "Index",
    "IndexConstraint",
    "IndexSummary",
    "ReasoningConstraint",
    "SampleResult",
    "ScoreResult",
    "SearchResult",
    "StepFunction",
    "beam_search",
    "build_index",
    "build_index_on_disk",
    "compact_index",
    "extend_beams",
    "finish_beams",
    "intersect",
    "load_index",
    "make_reorder",
    "make_token_map",
    "read_catalog",
    "reason_first",
    "sample",
    "score",
    "start_beams",
    "update_index",
]
