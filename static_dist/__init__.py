"""Sharded constrained decoding for generative retrieval."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from static_dist._base import DamagedIndexError
    from static_dist._catalog import Catalog, read_catalog
    from static_dist._constraint import Constraint, ReasoningConstraint, intersect, reason_first
    from static_dist._ids import embed_texts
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
    from static_dist._lists import ListConstraint, list_of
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
else:

    def __getattr__(name: str) -> object:
        """Imports a name when it is first used, so that the command can see to its signals before JAX is loaded."""
        if name in __all__:
            for layer in ("_base", "_catalog", "_ids", "_index", "_constraint", "_trie", "_lists", "_search"):
                offered = vars(importlib.import_module(f"{__name__}.{layer}"))
                if name in offered:
                    return globals().setdefault(name, offered[name])
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Beams",
    "Catalog",
    "Constraint",
    "DamagedIndexError",
    "Index",
    "IndexConstraint",
    "IndexSummary",
    "ListConstraint",
    "ReasoningConstraint",
    "SampleResult",
    "ScoreResult",
    "SearchResult",
    "StepFunction",
    "beam_search",
    "build_index",
    "build_index_on_disk",
    "compact_index",
    "embed_texts",
    "extend_beams",
    "finish_beams",
    "intersect",
    "list_of",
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
