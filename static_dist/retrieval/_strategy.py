"""How answers are chosen: by beam search, perhaps with wider and wider beams, or by sampling."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from static_dist._base import check_integer, per_level
from static_dist._search import MAX_BEAM_SIZE, Normalize, check_normalize, check_sampling_options
from static_dist.retrieval._reasoning import Reasoning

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
DEFAULT_MAX_BEAM_SIZE = 1024
_GROWTH = 4  # from one beam to the next: few widths to compile, and the earlier ones add a third to the cost


def search_options(options: Mapping[str, Any], normalize: Normalize, length: int) -> dict[str, Any]:
    """Checked keywords for `beam_search`; or, with a `seed` in place of the key, for `sample`.

    An option that is None was not given.
    """
    check_normalize(normalize)
    for_beams = {name: options[name] for name in BEAM_DEFAULTS if options[name] is not None}
    for_samples = {name: options[name] for name in SAMPLING_DEFAULTS if options[name] is not None}
    if list(for_samples) == ["seed"]:
        raise ValueError(
            "seed fixes the draws, and a beam search makes none; leave it out, or set num_samples"
        )
    if for_beams and for_samples:
        raise ValueError(
            f"{next(iter(for_beams))} is for beam search, and {next(iter(for_samples))} for sampling"
        )
    if not for_samples:
        chosen = BEAM_DEFAULTS | for_beams
        widths = per_level("beam_size", chosen["beam_size"], length, 1, MAX_BEAM_SIZE)
        return chosen | {"beam_size": widths, "normalize": normalize}
    chosen = SAMPLING_DEFAULTS | for_samples
    return {
        "seed": check_integer("seed", chosen.pop("seed"), 0, 2**32 - 1),
        "num_samples": check_integer("num_samples", chosen.pop("num_samples"), 1, MAX_BEAM_SIZE),
        "normalize": normalize,
        **check_sampling_options(**chosen),
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Widening:
    """The beams that a request is searched with, one after another, until its answer is certain."""

    beam_sizes: tuple[tuple[int, ...], ...] = ()  # each has a width for every level; none when sampling
    is_exact: bool = False

    @classmethod
    def plan(
        cls, options: Mapping[str, Any], *, exact: bool, max_beam_size: int | None, reasons: bool
    ) -> "Widening":
        """`options` come from `search_options`, and `reasons` says whether the model reasons first."""
        if not isinstance(exact, bool | np.bool_):
            raise ValueError(f"exact must be True or False, not {exact!r:.60}")
        if not exact:
            if max_beam_size is not None:
                raise ValueError("max_beam_size limits an exact search, so it needs exact")
            return cls(beam_sizes=(options["beam_size"],) if "beam_size" in options else ())
        obstacles = {
            "sampling": "seed" in options,
            "stop_early": options.get("stop_early"),
            "length_penalty": options.get("length_penalty"),
            "reasoning_delimiter": reasons,
        }
        if found := [name for name, is_used in obstacles.items() if is_used]:
            raise ValueError(
                f"exact cannot go with {found[0]}, under which no beam proves which items are best"
            )
        beam_sizes = [options["beam_size"]]
        width = max(options["beam_size"])
        widest = max(width, DEFAULT_MAX_BEAM_SIZE) if max_beam_size is None else max_beam_size
        widest = check_integer("max_beam_size", widest, width, MAX_BEAM_SIZE)
        while min(beam_sizes[-1]) < widest:
            # A width just short of the widest would cost a compilation and a search, and prove little more.
            width = widest if 1.5 * _GROWTH * width > widest else _GROWTH * width
            beam_sizes.append((width,) * len(beam_sizes[0]))
        return cls(beam_sizes=tuple(beam_sizes), is_exact=True)

    def beam_size(self, widenings: int) -> tuple[int, ...] | None:
        return self.beam_sizes[widenings] if self.beam_sizes else None

    def growth(self, widenings: int) -> float:
        """How many times wider than the first beam this one is."""
        return max(self.beam_sizes[widenings]) / max(self.beam_sizes[0]) if widenings else 1

    def can_widen(self, widenings: int) -> bool:
        return widenings + 1 < len(self.beam_sizes)

    @property
    def default_k(self) -> int | None:
        """An answer is no longer for having come from a wider beam."""
        return self.beam_sizes[0][-1] if self.beam_sizes else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy:
    """The `Retriever`'s arguments, as they were given."""

    given: Mapping[str, Any]  # for `search_options`
    normalize: Normalize
    exact: bool
    max_beam_size: int | None
    reasoning: Reasoning | None

    def check(self, id_length: int) -> tuple[dict[str, Any], Widening]:
        """For IDs of this length: the keywords that every search gets, and the beam widths."""
        length = id_length + (self.reasoning.length if self.reasoning else 0)
        options = search_options(self.given, self.normalize, length)
        widening = Widening.plan(
            options, exact=self.exact, max_beam_size=self.max_beam_size, reasons=self.reasoning is not None
        )
        return {name: value for name, value in options.items() if name != "beam_size"}, widening
