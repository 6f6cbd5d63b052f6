"""What an engine is made with, in a few records. The fields are the `Retriever`'s keywords, which describes them."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh

from static_dist._base import check_integer, parse_size
from static_dist._index import MAX_ADDED
from static_dist._lists import MAX_ITEMS
from static_dist._search import MAX_BEAM_SIZE, Model, Normalize, check_normalize, check_sampling_options
from static_dist.grammar import JsonSchema
from static_dist.retrieval._request import MAX_ITEM_IDS, MAX_PROMPT_TOKENS, PLACEHOLDER, check_text

PathName = str | os.PathLike[str]

UNTRAINED = "untrained"
DEFAULT_MAX_BEAM_SIZE = 1024
BEAM_DEFAULTS: dict[str, Any] = {"beam_size": 20, "stop_early": False, "length_penalty": 0}
SAMPLING_DEFAULTS: dict[str, Any] = {
    "num_samples": 1,
    "seed": 0,
    "temperature": 1,
    "top_k": None,
    "top_p": None,
    "distinct": False,
    "resample": False,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelOptions:
    checkpoint: PathName | None = None
    model: Model | Callable[..., Model] | Literal["untrained"] | None = None
    backend: Literal["jax", "torch"] = "jax"
    dtype: Literal["float32", "bfloat16"] | None = None
    tokenizer: PathName | None = None
    token_format: str | Sequence[str] | None = None
    level_offsets: int | Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.backend not in ("jax", "torch"):
            raise ValueError(f"backend must be jax or torch, not {self.backend!r}")
        if self.dtype not in (None, "float32", "bfloat16"):
            raise ValueError(f"dtype must be float32 or bfloat16, not {self.dtype!r}")
        if (self.checkpoint is None) == (self.model is None):
            raise ValueError(
                f"give one of checkpoint and model; model={UNTRAINED!r} ranks at random, for a trial"
            )
        stray = [
            name for name in ("dtype", "token_format", "level_offsets") if getattr(self, name) is not None
        ]
        if self.model is not None and (stray := ["backend"] if self.backend != "jax" else stray):
            raise ValueError(f"{stray[0]} applies to a checkpoint; a model of your own settles that itself")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptOptions:
    prompt_template: str = PLACEHOLDER
    id_prefix: str = ""
    id_suffix: str = ""
    id_separator: str | None = None  # None stands for ", " between texts, and for nothing between codes
    answer_prefix: str | None = None
    reasoning_delimiter: str | None = None
    reasoning_budget: int | None = None

    def __post_init__(self) -> None:
        for name, text in self.texts().items():
            check_text(name, text)
        if self.prompt_template.count(PLACEHOLDER) != 1:
            raise ValueError(
                f"prompt_template must hold {PLACEHOLDER} once, not {self.prompt_template!r:.60}"
            )
        if self.reasoning_delimiter is not None or self.reasoning_budget is not None:
            if not self.reasoning_delimiter or self.reasoning_budget is None:
                raise ValueError("reasoning_delimiter and reasoning_budget go together")
            check_integer("reasoning_budget", self.reasoning_budget, 0)

    def texts(self) -> dict[str, str]:
        """Those that hold something for a tokenizer to read."""
        given = dataclasses.asdict(self) | {"reasoning_budget": None}
        return {name: text for name, text in given.items() if text not in (None, "", PLACEHOLDER)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    items_per_answer: int | None = None
    json_schema: JsonSchema | None = None
    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.json_schema is None and self.max_length is not None:
            raise ValueError("max_length applies to json_schema")
        if self.json_schema is not None and self.items_per_answer is not None:
            raise ValueError(
                "items_per_answer cannot go with json_schema; give its array minItems and uniqueItems"
            )
        if self.items_per_answer is not None:
            check_integer("items_per_answer", self.items_per_answer, 1, MAX_ITEMS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """An option that is None was not given."""

    normalize: Normalize = "vocab"
    beam_size: int | Sequence[int] | None = None
    max_beam_size: int | None = None
    exact: bool = False
    stop_early: bool | None = None
    length_penalty: float | None = None
    num_samples: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    distinct: bool | None = None
    resample: bool | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.exact, bool | np.bool_):
            raise ValueError(f"exact must be True or False, not {self.exact!r:.60}")
        for_beams = list(self._given([*BEAM_DEFAULTS, "max_beam_size"]))
        for_samples = [name for name in self._given(SAMPLING_DEFAULTS) if name != "seed"]
        if self.seed is not None and not for_samples:
            raise ValueError(
                "seed fixes the draws, and a beam search makes none; leave it out, or set num_samples"
            )
        if for_beams and for_samples:
            raise ValueError(f"{for_beams[0]} is for beam search, and {for_samples[0]} for sampling")

    @functools.cached_property
    def samples(self) -> bool:
        return bool(self._given(SAMPLING_DEFAULTS))

    def keywords(self) -> dict[str, Any]:
        """Checked, for `beam_search`, but for the widths; or, with a `seed` in place of the key, for `sample`."""
        normalize = {"normalize": check_normalize(self.normalize)}
        if not self.samples:
            chosen = BEAM_DEFAULTS | self._given(BEAM_DEFAULTS) | normalize
            return {name: value for name, value in chosen.items() if name != "beam_size"}
        chosen = SAMPLING_DEFAULTS | self._given(SAMPLING_DEFAULTS)
        return normalize | {
            "seed": check_integer("seed", chosen.pop("seed"), 0, 2**32 - 1),
            "num_samples": check_integer("num_samples", chosen.pop("num_samples"), 1, MAX_BEAM_SIZE),
            **check_sampling_options(**chosen),
        }

    def _given(self, names: Any) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    config: PathName | Mesh | None = None
    batch_size: int | None = None
    rule_bytes: int | str | None = None
    device_bytes: int | str | None = None
    prompt_cache_bytes: int | str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.config, str | os.PathLike | Mesh | None):
            raise ValueError(
                f"config must be a mesh config's name or file, or a Mesh, not {type(self.config).__name__}"
            )
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 1)
        self.prompt_budget()

    def prompt_budget(self) -> int | None:
        size = self.prompt_cache_bytes
        if isinstance(size, str):
            return parse_size("prompt_cache_bytes", size)
        return None if size is None else check_integer("prompt_cache_bytes", size, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingLimits:
    """What keeps a server's programs few."""

    max_prompt_tokens: int = 2048
    max_exclude: int = 1024
    spare: int = 1024  # as in `sharding.place`, beyond the additions that are pending when an index is placed
    headroom: float = 0.2  # as in `sharding.place`

    def __post_init__(self) -> None:
        check_integer("max_prompt_tokens", self.max_prompt_tokens, 1, MAX_PROMPT_TOKENS)
        check_integer("max_exclude", self.max_exclude, 1, MAX_ITEM_IDS)
        check_integer("spare", self.spare, 0, MAX_ADDED)


@dataclasses.dataclass(frozen=True)
class EngineOptions:
    model: ModelOptions
    prompts: PromptOptions
    answers: AnswerOptions
    search: SearchOptions
    devices: DeviceOptions
    limits: ServingLimits | None = None  # for a server

    def __post_init__(self) -> None:
        if self.search.exact:
            self.check_exact()
        if self.answers.items_per_answer and self.search.normalize == "level":
            raise ValueError('items_per_answer cannot go with normalize="level"; use "vocab" or "allowed"')

    @classmethod
    def of(cls, limits: ServingLimits | None = None, /, **keywords: Any) -> "EngineOptions":
        """Gives each keyword to the record that has it."""
        kinds: list[Any] = [ModelOptions, PromptOptions, AnswerOptions, SearchOptions, DeviceOptions]
        names = [[field.name for field in dataclasses.fields(kind)] for kind in kinds]
        if unknown := set(keywords).difference(*names):
            raise TypeError(
                f"unknown option {min(unknown)!r}; the options are {', '.join(map(', '.join, names))}"
            )
        model, prompts, answers, search, devices = (
            kind(**{name: keywords[name] for name in own if name in keywords})
            for kind, own in zip(kinds, names, strict=True)
        )
        return cls(model, prompts, answers, search, devices, limits)

    def check_exact(self) -> None:
        obstacles = {
            "sampling": self.search.samples,
            "stop_early": self.search.stop_early,
            "length_penalty": self.search.length_penalty,
            "reasoning_delimiter": self.prompts.reasoning_delimiter,
        }
        if found := [name for name, is_used in obstacles.items() if is_used]:
            raise ValueError(
                f"exact cannot go with {found[0]}, under which no beam proves which items are best"
            )
