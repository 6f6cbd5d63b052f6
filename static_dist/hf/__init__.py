"""PyTorch models of Hugging Face transformers under any constraint. It needs the `torch` extra.

`beam_search`, `sample` and `score` run a model with this library's own search. `LogitsProcessor` holds
transformers' `generate` to a constraint instead, and `make_rollout` draws samples for TRL.
"""

import os

from static_dist.hf._loading import load_model
from static_dist.hf._model import WithPromptCache
from static_dist.hf._processor import LogitsProcessor
from static_dist.hf._prompt_cache import PromptStates
from static_dist.hf._rollout import make_rollout
from static_dist.hf._score import MOST_TOKENS_A_GROUP, score
from static_dist.hf._search import beam_search, sample

# When JAX first uses a GPU it would take 75% of the memory, which the PyTorch model needs.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

__all__ = ["LogitsProcessor", "beam_search", "make_rollout", "sample", "score"]
