"""From requests to answers, on the host: checking, prompts, batching, rules and the lookup of items.

`Retriever` is the way in. It stands on `_stages`, which checks, batches and runs requests, and `_serving` adapts it to
a server. `prompts/` makes tokens of a request, `backends/` runs the model, `answers/` reads its results, and `files/`
reads and writes the files of `static-dist decode`. `evaluate`, in `evaluation/`, measures the answers.
"""

from static_dist.retrieval._batching import Batch as _Batch
from static_dist.retrieval._requests import (
    KEYS as _REQUEST_KEYS,
    ReadyRequest as _ReadyRequest,
    Request as _Request,
)
from static_dist.retrieval._retriever import Retriever
from static_dist.retrieval._serving import (
    ServingLimits as _ServingLimits,
    ServingRetriever as _ServingRetriever,
)
from static_dist.retrieval._stages import RunningBatch as _RunningBatch
from static_dist.retrieval._strategy import (
    BEAM_DEFAULTS as _BEAM_DEFAULTS,
    DEFAULT_MAX_BEAM_SIZE as _DEFAULT_MAX_BEAM_SIZE,
    SAMPLING_DEFAULTS as _SAMPLING_DEFAULTS,
)
from static_dist.retrieval.answers._results import Answer as _Answer, Outcome as _Outcome
from static_dist.retrieval.backends._backend import IdScores as _IdScores
from static_dist.retrieval.backends._untrained import untrained_model as _untrained_model
from static_dist.retrieval.evaluation._evaluate import (
    Evaluation as _Evaluation,
    check_ks as _check_ks,
    check_target as _check_target,
    evaluate,
)
from static_dist.retrieval.files._answer_file import AnswerFile as _AnswerFile
from static_dist.retrieval.files._request_file import RequestFile as _RequestFile

__all__ = ["Retriever", "evaluate"]
