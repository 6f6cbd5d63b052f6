"""Sharded, exact constrained decoding for generative retrieval."""

from static_dist._beams import Beams, SearchResult, extend_beams, finish_beams, start_beams
from static_dist._build import build_index
from static_dist._constraint import Constraint
from static_dist._disk_build import build_index_on_disk
from static_dist._index import Index, load_index
from static_dist._reorder import make_reorder
from static_dist._search import beam_search

__all__ = [
    "Beams",
    "Constraint",
    "Index",
    "SearchResult",
    "beam_search",
    "build_index",
    "build_index_on_disk",
    "extend_beams",
    "finish_beams",
    "load_index",
    "make_reorder",
    "start_beams",
]
