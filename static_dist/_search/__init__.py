"""Beam search and sampling, as whole programs and as single steps.

Constraints are known here only by their interface, and models only by their `step` function.
"""

from static_dist._search._beams import (
    MAX_BEAM_SIZE,
    Beams,
    SearchResult,
    extend_beams,
    finish_beams,
    start_beams,
)
from static_dist._search._model import Model, search_prompts
from static_dist._search._reorder import make_reorder
from static_dist._search._sampling import SampleResult, check_sampling_options, sample
from static_dist._search._search import beam_search
from static_dist._search._select import Normalize
from static_dist._search._unconstrained import unconstrained_search

__all__ = [
    "MAX_BEAM_SIZE",
    "Beams",
    "Model",
    "Normalize",
    "SampleResult",
    "SearchResult",
    "beam_search",
    "check_sampling_options",
    "extend_beams",
    "finish_beams",
    "make_reorder",
    "sample",
    "search_prompts",
    "start_beams",
    "unconstrained_search",
]
