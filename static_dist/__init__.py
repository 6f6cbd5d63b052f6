"""Sharded, exact constrained decoding for generative retrieval."""

from static_dist._beams import Beams, SearchResult, extend_beams, finish_beams, start_beams
from static_dist._constraint import Constraint
from static_dist._disk_build import build_index_on_disk
from static_dist._index import Index, build_index, load_index
from static_dist._index_constraint import IndexConstraint
from static_dist._readers import read_catalog
from static_dist._reasoning import ReasoningConstraint, reason_first
from static_dist._reorder import make_reorder
from static_dist._sampling import SampleResult, sample
from static_dist._search import beam_search
from static_dist._stored_changes import compact_index, update_index

__all__ = [
    "Beams",
    "Constraint",
    "Index",
    "IndexConstraint",
    "ReasoningConstraint",
    "SampleResult",
    "SearchResult",
    "beam_search",
    "build_index",
    "build_index_on_disk",
    "compact_index",
    "extend_beams",
    "finish_beams",
    "load_index",
    "make_reorder",
    "read_catalog",
    "reason_first",
    "sample",
    "start_beams",
    "update_index",
]
