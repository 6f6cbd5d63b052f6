"""From requests to answers, on the host: checking, prompts, batching, rules and the lookup of items.

`Retriever` is the way in. `prompts/` makes tokens of a request, `backends/` runs the model, and `files/` reads
and writes the files of `static-dist decode`.
"""

from static_dist.retrieval._retriever import Retriever
from static_dist.retrieval._strategy import (
    BEAM_DEFAULTS as _BEAM_DEFAULTS,
    SAMPLING_DEFAULTS as _SAMPLING_DEFAULTS,
)
from static_dist.retrieval.backends._untrained import untrained_model as _untrained_model
from static_dist.retrieval.files._answer_file import AnswerFile as _AnswerFile
from static_dist.retrieval.files._request_file import RequestFile as _RequestFile

__all__ = ["Retriever"]
