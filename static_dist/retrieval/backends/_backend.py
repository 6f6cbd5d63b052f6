"""What a model is loaded for, and what comes of loading it, whatever runs it."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from static_dist._base import PromptCounters
from static_dist._constraint import Constraint
from static_dist._hub import PromptTokenizer
from static_dist._index import Index
from static_dist._search import ScoreResult, SearchResult
from static_dist.grammar import Grammar
from static_dist.retrieval._batching import Batch, PassShape, ReadyRequest
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._forms import Form
from static_dist.retrieval._reasoning import Reasoning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    allowed: Index | Grammar
    mesh: Mesh
    options: Mapping[str, Any]  # from `SearchOptions.keywords`
    form: Form | None  # if an answer names several items
    reasoning: Reasoning | None
    answer_prefix: Sequence[int]  # empty with reasoning, whose delimiter ends with it
    prompt_cache_bytes: int | None  # None for the default
    max_prompt_tokens: int  # the model may have room for fewer

    @property
    def length(self) -> int:
        """The most tokens that the model writes."""
        allowed = self.allowed
        of_answer = self.form.length(allowed) if self.form and isinstance(allowed, Index) else allowed.length
        return of_answer + (self.reasoning.length if self.reasoning else 0)

    @property
    def is_in_tokens(self) -> bool:
        """Whether the constraint turns codes into the model's tokens itself."""
        return self.reasoning is not None or self.form is not None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class IdScores:
    """The part of a `ScoreResult` that answers need. Every array has an axis for the IDs."""

    scores: np.ndarray
    allowed: np.ndarray
    model_scores: np.ndarray
    prefix_scores: np.ndarray  # with a last axis for the levels
    saw_nan: np.ndarray

    @classmethod
    def of(cls, result: ScoreResult) -> "IdScores":
        arrays: dict[str, Any] = {
            "scores": result.scores,
            "allowed": result.allowed,
            "model_scores": result.model_scores,
            "prefix_scores": result.prefix_scores,
            "saw_nan": result.saw_nan[:, None].repeat(result.scores.shape[1], axis=1),
        }
        return cls(**arrays)


class Searched(NamedTuple):
    """What the model writes under. Both are None for texts that are scored."""

    constraint: Constraint | None
    needed_codes: int | None  # the constraint's, which only the host can tell


class PromptCache(Protocol):
    """The keys of recent prompts. It belongs to one set of weights."""

    is_shared: bool  # if not, a prompt's keys serve only the request of that number
    pass_shapes: Sequence[PassShape]  # of its own programs, the first of which can do the work of all

    def counters(self) -> PromptCounters: ...

    def clear(self) -> None: ...

    def choose_rows(self, batch: Batch) -> Sequence[int]:
        """The batch's `places`."""

    def count_held(self, requests: Sequence[ReadyRequest], most_a_lane: int) -> int:
        """How many of the first prompts it holds at once, if no device gets more than so many. At least one."""


class Backend(Protocol):
    compiles_ahead: bool  # whether `compile` leaves nothing to be compiled when the batch runs
    programs: Hashable  # equal for backends that share their compiled programs

    def search(self, batch: Batch, searched: Searched) -> SearchResult:
        """A row for each of the batch's. It may return before the devices have finished."""

    def score(self, batch: Batch, searched: Searched) -> list[IdScores]:
        """The scores of the batch's sequences, in consecutive parts. Under no constraint, those are texts."""

    def compile(self, batch: Batch, searched: Searched) -> None:
        """Compiles what it can of that batch's work, and runs none of it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextRoom:
    """How long a text may be that is scored under no constraint, and the prompt before it."""

    length: int  # with its end token
    max_prompt_tokens: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadedModel:
    backend: Backend
    prompt_cache: PromptCache | None  # with one, no program depends on a batch's width
    tokenizer: PromptTokenizer | None
    code_tokens: CodeTokens
    vocab_size: int  # prompt tokens must be below this
    max_prompt_tokens: int
    takes_empty_prompt: bool
    prompt_ending: Sequence[int]  # the answer's prefix, if the prompt is the place for it
    identity: Callable[[], dict[str, str]]  # what tells it from other models; that reads every weight
    text_room: TextRoom | None  # None if the model cannot score texts
    # Given this and a task with another index: this again if it serves as it is, or else the same weights anew.
    refit: Callable[["LoadedModel", Task], "LoadedModel"]


_PROGRAMS: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def shared_program(key: Hashable, program: Any) -> Any:
    """The jitted function that is in use under this key, or else `program`. So new weights compile nothing.

    It outlives the weights that it was made for, and must hold none of them.
    """
    return _PROGRAMS.setdefault(key, program)


def request_axes(mesh: Mesh) -> tuple[str, ...]:
    """The axes that split a batch's requests."""
    return tuple(axis for axis in mesh.axis_names if axis not in ("beam", "model"))


def spread(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def as_argument(array: np.ndarray, sharding: NamedSharding) -> Any:
    """For one call of a program, which moves it to a single device much faster than `spread` does."""
    return array if sharding.num_devices == 1 else spread(array, sharding)


def scoring_options(options: Mapping[str, Any], constraint: Constraint | None) -> dict[str, Any]:
    """Those of a search's options that `score` takes too. Texts under no constraint take none."""
    names = () if constraint is None else ("normalize", "length_penalty", "offsets", "token_map")
    return {name: options[name] for name in names if name in options}
