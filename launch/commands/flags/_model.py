"""The flags that say which model `decode` runs, and how its prompts are made."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from absl import flags

from static_dist._search import Model
from static_dist.launch.commands.flags import _flags
from static_dist.retrieval import _untrained_model as untrained_model

UNTRAINED = "untrained"
_PASSED_ON = (
    "checkpoint",
    "backend",
    "dtype",
    "tokenizer",
    "token_format",
    "prompt_template",
    "id_prefix",
    "id_suffix",
    "id_separator",
    "answer_prefix",
)


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, default=None, flag_values=values)
    string("checkpoint", help="A Hugging Face checkpoint: a folder, or a name on the hub.")
    backend = "What runs the checkpoint. torch takes any causal or encoder-decoder model of transformers."
    flags.DEFINE_enum("backend", "jax", ("jax", "torch"), backend, values)
    flags.DEFINE_enum("dtype", "float32", ("float32", "bfloat16"), "Of the checkpoint's weights.", values)
    string(
        "model",
        help="In place of --checkpoint: module:factory, for a static_dist.launch.Model. "
        "Or 'untrained', for a small transformer that ranks at random.",
    )
    string("tokenizer", help="A model's name, or a tokenizer.json. By default the checkpoint's.")
    string(
        "token_format",
        help="For a catalog of bare integers, the checkpoint's name for a code: '<{letter}_{code}>'.",
    )
    offsets = "In place of --token_format: the token of code 0, one or one a level: 32000,32256,32512."
    flags.DEFINE_list("level_offsets", None, offsets, values)
    string("prompt_template", default="{history}", help="The prompt of a request that has a history.")
    string("id_prefix", help="Put before each ID in a history, and before the answer: '<|sid_begin|>'.")
    string("id_suffix", help="Put after each ID in a history: '<|sid_end|>'.")
    string(
        "id_separator", help="Put between the IDs of a history. By default nothing, or ', ' between texts."
    )
    string("answer_prefix", help="Put before the answer, whatever the prompt. By default --id_prefix.")


def keywords(values: flags.FlagValues) -> dict[str, Any]:
    """For the `Retriever`, all but `model`."""
    if values.checkpoint is not None and values.model:
        raise flags.Error("give only one of --checkpoint and --model")
    found = _flags.given(values, *_PASSED_ON)
    if values["level_offsets"].present:
        found["level_offsets"] = _flags.one_or_each(values, "level_offsets")
    return found


def import_factory(name: str) -> Callable[..., Model]:
    """The function that `--model=module:factory` names."""
    if name == UNTRAINED:
        return lambda sizes, _: untrained_model(sizes.length, sizes.vocab_size)
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise ValueError(f"--model must look like module:factory, or be {UNTRAINED}, not {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"--model={name}: {error}") from None
    if not callable(factory := getattr(module, attribute, None)):
        raise ValueError(f"--model={name}: the module has no function {attribute!r}")
    return factory
