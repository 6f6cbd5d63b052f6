"""What a model is loaded for, and what comes of loading it, whatever runs it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from jax.sharding import Mesh

from static_dist._constraint import Constraint
from static_dist._index import Index
from static_dist._search import SearchResult
from static_dist.grammar import Grammar
from static_dist.retrieval._batching import Batch
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._reasoning import Reasoning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    allowed: Index | Grammar
    constraint: Constraint  # that, placed on the mesh
    mesh: Mesh
    options: Mapping[str, Any]  # from `search_options`
    reasoning: Reasoning | None
    answer_prefix: Sequence[int]  # empty with reasoning, whose delimiter ends with it

    @property
    def length(self) -> int:
        """The most tokens that the model writes."""
        return self.allowed.length + (self.reasoning.length if self.reasoning else 0)


class Backend(Protocol):
    def search(self, batch: Batch, constraint: Constraint) -> SearchResult:
        """A row for each of the batch's. It may return before the devices have finished."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadedModel:
    backend: Backend
    code_tokens: CodeTokens
    vocab_size: int  # prompt tokens must be below this
    max_prompt_tokens: int
    prompt_ending: Sequence[int]  # the answer's prefix, if the prompt is the place for it
    identity: Callable[[], dict[str, str]]  # what tells it from other models; that reads every weight
