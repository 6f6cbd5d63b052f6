"""Beam search, sampling and scoring, as whole programs and as single steps.

Constraints are known here only by their interface, and models only by their `step` function. `_beams.extend` is
one step under a `Strategy`, and `_loop` runs those steps as one compiled program.
"""

from static_dist._search._beam_search import beam_search, beam_strategies, check_widths
from static_dist._search._beams import (
    MAX_BEAM_SIZE,
    check_logits,
    check_normalize,
    extend,
    extend_beams,
    finish_beams,
    start_beams,
)
from static_dist._search._calls import CodesOnly
from static_dist._search._logits import Normalize
from static_dist._search._loop import StepFunction, unrolled_levels
from static_dist._search._model import Model, score_prompts, search_prompts
from static_dist._search._records import Beams, SearchResult
from static_dist._search._reorder import make_reorder
from static_dist._search._strategy import Strategy
from static_dist._search._tails import spell_out, tokens_ahead
from static_dist._search._unconstrained import unconstrained_search
from static_dist._search.sampling._drawing import SampleResult, sampling_strategy
from static_dist._search.sampling._options import check_sampling_options
from static_dist._search.sampling._sampling import sample
from static_dist._search.scoring._no_constraint import NoConstraint
from static_dist._search.scoring._score import MOST_LOGITS_A_CALL, score
from static_dist._search.scoring._tally import ScoreResult, Scoring, check_ids, check_scoring_options
