"""The flags that say how `decode` chooses: by beam search, or by sampling."""

import functools
from typing import Any, get_args

import numpy as np
from absl import flags

from static_dist._base import check_integer, per_level
from static_dist._search import MAX_BEAM_SIZE, Normalize, check_sampling_options

_FOR_BEAMS = ("beam_size", "stop_early", "length_penalty")
_FOR_SAMPLES = ("temperature", "top_k", "top_p", "distinct", "resample")


def define_flags(values: flags.FlagValues) -> None:
    number, integer, switch = (
        functools.partial(define, flag_values=values)
        for define in (flags.DEFINE_float, flags.DEFINE_integer, flags.DEFINE_bool)
    )
    flags.DEFINE_enum("normalize", "vocab", get_args(Normalize), "What scores are normalized over.", values)
    flags.DEFINE_list("beam_size", "20", "The beam width, or one for each level: 20,50,20.", values)
    early = "Stops calling the model once the IDs are settled; scores then cover only the steps before."
    switch("stop_early", False, early)
    number("length_penalty", 0, "Where lengths vary, scores are divided by (length + 1) to this power.")
    integer("num_samples", 1, "Samples this many answers, in place of beam search. So do the flags below.")
    number("temperature", 1, "Divides the logits; 0 is greedy.")
    integer("top_k", None, "Draws only from this many of the allowed tokens.")
    number("top_p", None, "Draws only from the likeliest allowed tokens that together have this probability.")
    switch("distinct", False, "Draws without replacement.")
    switch("resample", False, "Corrects the bias of masking, by drawing again from the samples.")
    integer("seed", 0, "With a request's place in its file, it fixes the draws.")


def options(values: flags.FlagValues, length: int) -> dict[str, Any]:
    """Checked keywords for `beam_search`; or, with a `seed` among them, for `sample`."""
    if sampling := [name for name in ("num_samples", "seed", *_FOR_SAMPLES) if values[name].present]:
        if stray := [name for name in _FOR_BEAMS if values[name].present]:
            raise flags.Error(f"--{stray[0]} is for beam search, and --{sampling[0]} for sampling")
        return {
            "seed": check_integer("seed", values.seed, 0, 2**32 - 1),
            "num_samples": check_integer("num_samples", values.num_samples, 1, MAX_BEAM_SIZE),
            "normalize": values.normalize,
            **check_sampling_options(*(values[name].value for name in _FOR_SAMPLES)),
        }
    widths = [int(width) if width.isdecimal() else width for width in values.beam_size]
    given = widths[0] if len(widths) == 1 else np.array(widths, object)
    return {
        "beam_size": per_level("beam_size", given, length, 1, MAX_BEAM_SIZE),
        **{name: values[name].value for name in ("normalize", "stop_early", "length_penalty")},
    }
