"""How answers are chosen: by beam search, or by sampling."""

from collections.abc import Mapping
from typing import Any

from static_dist._base import check_integer, per_level
from static_dist._search import MAX_BEAM_SIZE, Normalize, check_normalize, check_sampling_options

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


def search_options(options: Mapping[str, Any], normalize: Normalize, length: int) -> dict[str, Any]:
    """Checked keywords for `beam_search`; or, with a `seed` in place of the key, for `sample`.

    An option that is None was not given.
    """
    check_normalize(normalize)
    for_beams = {name: options[name] for name in BEAM_DEFAULTS if options[name] is not None}
    for_samples = {name: options[name] for name in SAMPLING_DEFAULTS if options[name] is not None}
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
