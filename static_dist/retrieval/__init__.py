"""From requests to answers, on the host: checking, prompts, batching, rules and the lookup of items.

`_engine` does that, with the `_request`'s form, its `_prompts`, `_batching`, a model from `backends/` and `_answers`.
It has four fronts: `Retriever`; `evaluate`, in `evaluation/`; `static-dist decode`, whose files are in `files/`; and
`static-dist serve`, for which `_serving` shapes the batches. The first three go through `_running`.
"""

from static_dist.retrieval._answers import Answer, Outcome, RunningBatch
from static_dist.retrieval._batching import Batch, ReadyRequest
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._options import (
    BEAM_DEFAULTS,
    DEFAULT_MAX_BEAM_SIZE,
    SAMPLING_DEFAULTS,
    UNTRAINED,
    EngineOptions,
    ServingLimits,
)
from static_dist.retrieval._prompts import id_array
from static_dist.retrieval._request import KEYS, PLACEHOLDER, AnswerForm, Request, json_schemas
from static_dist.retrieval._retriever import Retriever
from static_dist.retrieval._running import run_requests
from static_dist.retrieval._serving import ServedEngine
from static_dist.retrieval.backends._untrained import untrained_model
from static_dist.retrieval.evaluation._evaluate import Evaluation, check_ks, check_target, evaluate
from static_dist.retrieval.files._answer_file import AnswerFile
from static_dist.retrieval.files._request_file import RequestFile

__all__ = ["Retriever", "evaluate"]
