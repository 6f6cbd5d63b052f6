"""The flags that say how answers are chosen: by beam search or by sampling, and whether the model reasons first."""

import functools
from typing import Any, get_args

from absl import flags

from static_dist._search import Normalize
from static_dist.launch.commands.flags import _flags
from static_dist.retrieval import (
    _BEAM_DEFAULTS as BEAM_DEFAULTS,
    _DEFAULT_MAX_BEAM_SIZE as DEFAULT_MAX_BEAM_SIZE,
    _SAMPLING_DEFAULTS as SAMPLING_DEFAULTS,
)


def define_flags(values: flags.FlagValues) -> None:
    def define(kind: Any, name: str, text: str) -> None:
        kind(name, (BEAM_DEFAULTS | SAMPLING_DEFAULTS).get(name), text, flag_values=values)

    number = functools.partial(define, flags.DEFINE_float)
    integer = functools.partial(define, flags.DEFINE_integer)
    switch = functools.partial(define, flags.DEFINE_bool)
    flags.DEFINE_enum("normalize", "vocab", get_args(Normalize), "What scores are normalized over.", values)
    widths = "The beam width, or one for each level: 20,50,20."
    flags.DEFINE_list("beam_size", str(BEAM_DEFAULTS["beam_size"]), widths, values)
    switch("exact", "Searches again with wider beams, where needed, until a request's k results are certain.")
    flags.DEFINE_integer(
        "max_beam_size", DEFAULT_MAX_BEAM_SIZE, "With --exact: the widest beam.", flag_values=values
    )
    switch(
        "stop_early", "Stops calling the model once the IDs are settled; scores cover only the steps before."
    )
    number("length_penalty", "Where lengths vary, scores are divided by (length + 1) to this power.")
    integer("num_samples", "Samples this many answers, in place of beam search. So do the next six flags.")
    number("temperature", "Divides the logits; 0 is greedy.")
    integer("top_k", "Draws only from this many of the allowed tokens.")
    number("top_p", "Draws only from the likeliest allowed tokens that together have this probability.")
    switch("distinct", "Draws without replacement.")
    switch("resample", "Corrects the bias of masking, by drawing again from the samples.")
    integer("seed", "With a request's place in its file, it fixes the draws.")
    delimiter = (
        "Lets the model write freely up to this text, such as '</think>', and constrains what follows."
    )
    define(flags.DEFINE_string, "reasoning_delimiter", delimiter)
    integer("reasoning_budget", "With --reasoning_delimiter: the most tokens before it.")


def keywords(values: flags.FlagValues) -> dict[str, Any]:
    """For the `Retriever`."""
    for_beams = _flags.given(values, *BEAM_DEFAULTS)
    for_samples = _flags.given(values, *SAMPLING_DEFAULTS)
    if for_beams and for_samples:
        raise flags.Error(
            f"--{next(iter(for_beams))} is for beam search, and --{next(iter(for_samples))} for sampling"
        )
    if "beam_size" in for_beams:
        for_beams["beam_size"] = _flags.one_or_each(values, "beam_size")
    others = ("normalize", "exact", "max_beam_size", "reasoning_delimiter", "reasoning_budget")
    return for_beams | for_samples | _flags.given(values, *others)
