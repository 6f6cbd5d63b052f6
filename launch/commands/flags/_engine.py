"""The flags that make an `Engine`, for the commands that answer requests."""

import dataclasses
import hashlib
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
from absl import flags

from static_dist import grammar
from static_dist._base import parse_size, stopped_clock
from static_dist._hub import load_tokenizer, tokenizer_digest
from static_dist._index import Index, load_index
from static_dist._search import Model, Normalize
from static_dist.grammar import DEFAULT_LENGTH, Where
from static_dist.launch.cluster import _cluster
from static_dist.launch.commands.flags import _flags
from static_dist.retrieval import (
    BEAM_DEFAULTS,
    DEFAULT_MAX_BEAM_SIZE,
    SAMPLING_DEFAULTS,
    UNTRAINED,
    Engine,
    EngineOptions,
    ReadyRequest,
    Request,
    RequestFile,
    ServingLimits,
)
from static_dist.sharding import MeshConfig, build_mesh, describe_mesh

_GRAMMAR_MAKERS: dict[str, Callable[..., grammar.Grammar]] = {
    "regex": grammar.from_regex,
    "json_schema": grammar.from_json_schema,
    "grammar": grammar.from_lark,
}
_KINDS = ("index", *_GRAMMAR_MAKERS)
_PASSED_ON = (  # to the engine as they are, if they are given
    *("checkpoint", "backend", "dtype", "tokenizer", "token_format", "batch_size"),
    *("prompt_template", "id_prefix", "id_suffix", "id_separator", "answer_prefix"),
    *("normalize", "exact", "max_beam_size", "reasoning_delimiter", "reasoning_budget", "items_per_answer"),
)


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string("index", "The index's folder.")
    main.string("checkpoint", "A Hugging Face checkpoint: a folder, or a name on the hub.")
    widths = "The beam width, or one for each level: 20,50,20."
    main.comma_separated("beam_size", widths, str(BEAM_DEFAULTS["beam_size"]))
    _define_model(values)
    _define_search(values)
    _define_grammar(values)
    _define_devices(values)


def _define_model(values: flags.FlagValues) -> None:
    model = _flags.Topic(values, "The model")
    model.string(
        "model",
        "In place of --checkpoint: module:factory, for a static_dist.launch.Model. "
        f"Or '{UNTRAINED}', for a small transformer that ranks at random.",
    )
    backend = "What runs the checkpoint. torch takes any causal or encoder-decoder model of transformers."
    model.choice("backend", backend, "jax", enum_values=("jax", "torch"))
    _flags.define_dtype(model)
    model.string("tokenizer", "A model's name, or a tokenizer.json. By default the checkpoint's.")
    model.string(
        "token_format",
        "For a catalog of bare integers, the checkpoint's name for a code: '<{letter}_{code}>'.",
    )
    offsets = "In place of --token_format: the token of code 0, one or one a level: 32000,32256,32512."
    model.comma_separated("level_offsets", offsets)

    prompts = _flags.Topic(values, "Prompts")
    prompts.string("prompt_template", "The prompt of a request that has a history.", "{history}")
    prompts.string("id_prefix", "Put before each ID in a history, and before the answer: '<|sid_begin|>'.")
    prompts.string("id_suffix", "Put after each ID in a history: '<|sid_end|>'.")
    prompts.string(
        "id_separator", "Put between the IDs of a history. By default nothing, or ', ' between texts."
    )
    prompts.string("answer_prefix", "Put before the answer, whatever the prompt. By default --id_prefix.")
    delimiter = (
        "Lets the model write freely up to this text, such as '</think>', and constrains what follows."
    )
    prompts.string("reasoning_delimiter", delimiter)
    prompts.integer("reasoning_budget", "With --reasoning_delimiter: the most tokens before it.")


def _define_search(values: flags.FlagValues) -> None:
    search = _flags.Topic(values, "The search")
    search.integer(
        "items_per_answer", "Each result is a list of this many distinct items, written in one go."
    )
    search.switch(
        "exact", "Searches again with wider beams, where needed, until a request's k results are certain."
    )
    search.integer(
        "max_beam_size",
        "The widest beam that a request may get, by --exact, its k or its own beam_size.",
        DEFAULT_MAX_BEAM_SIZE,
    )
    search.choice("normalize", "What scores are normalized over.", "vocab", enum_values=get_args(Normalize))
    search.switch(
        "stop_early", "Stops calling the model once the IDs are settled; scores cover only the steps before."
    )
    search.number("length_penalty", "Where lengths vary, scores are divided by (length + 1) to this power.")

    sampling = _flags.Topic(values, "Sampling, in place of beam search")
    sampling.integer(
        "num_samples",
        "Samples this many answers. The next five flags turn sampling on too.",
        SAMPLING_DEFAULTS["num_samples"],
    )
    sampling.number("temperature", "Divides the logits; 0 is greedy.", SAMPLING_DEFAULTS["temperature"])
    sampling.integer("top_k", "Draws only from this many of the allowed tokens.")
    sampling.number(
        "top_p", "Draws only from the likeliest allowed tokens that together have this probability."
    )
    sampling.switch("distinct", "Draws without replacement.")
    sampling.switch("resample", "Corrects the bias of masking, by drawing again from the samples.")
    sampling.integer("seed", "With a request's place in its file, it fixes the draws.")


def _define_grammar(values: flags.FlagValues) -> None:
    kinds = _flags.Topic(values, "A grammar, in place of --index")
    kinds.string("regex", "A pattern that each answer must match in full.")
    kinds.string(
        "json_schema",
        'A file with a JSON Schema. With --index, a string that has "x-catalog": true is one of its names.',
    )
    kinds.string("grammar", "A file with a Lark grammar.")
    kinds.integer("max_length", "The most tokens in an answer.", DEFAULT_LENGTH)
    kinds.choice("grammar_path", "Where masks are made.", "auto", enum_values=get_args(Where))
    kinds.integer("end_token", "By default the tokenizer's.")


def _define_devices(values: flags.FlagValues) -> None:
    devices = _flags.Topic(values, "Devices")
    _flags.define_config(devices)
    batch = "Requests a batch, rounded up to a multiple of the devices that split them; by default 2 each."
    devices.integer("batch_size", batch, lower_bound=1)
    devices.string(
        "rule_bytes", "The most that recent filters and boosts may take of each device, such as 1GB."
    )
    index = "The most that the index may take of each device, such as 100MB; the rest is read from its files."
    devices.string("device_bytes", index)
    devices.string(
        "prompt_cache_bytes",
        "The most that the keys of a checkpoint's recent prompts may take of each device; 0 reuses none. "
        "By default 1GB, or room for 65,536 tokens if that is less.",
    )
    _flags.define_job(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineFlags:
    """All that can be read and checked before JAX starts."""

    values: flags.FlagValues
    config: MeshConfig
    keywords: dict[str, Any]  # for `EngineOptions.of`
    allowed: Index | grammar.Grammar
    digest: str  # of `allowed`

    @classmethod
    def read(cls, values: flags.FlagValues) -> "EngineFlags":
        config = _flags.config(values)
        if values.backend == "torch":  # whose model runs on one device
            config = dataclasses.replace(config, takes_all=False)
        keywords = _keywords(values)
        allowed, digest = _read_allowed(values)
        if not (values.checkpoint or values.model):
            raise flags.Error(
                "missing --checkpoint or --model; to try the command with random rankings, give --model=untrained"
            )
        return cls(values=values, config=config, keywords=keywords, allowed=allowed, digest=digest)

    @property
    def index(self) -> Index | None:
        return self.allowed if isinstance(self.allowed, Index) else None

    def identity(self, engine: Engine) -> dict[str, str]:
        """What fixes the answers. The mesh and the batch size do not. It reads every weight."""
        return self._allowed_identity() | {"model": repr(self.values.model)} | engine.identity()

    def _allowed_identity(self) -> dict[str, str]:
        return {"index" if self.values.index else "grammar": self.digest}

    def load(self, limits: ServingLimits | None = None) -> Engine:
        """Loads the index and the model. Every process must call it."""
        values = self.values
        shapes = {"config": repr(self.config), "batch size": str(values.batch_size)}
        shapes |= {
            name: str(self.keywords.get(name))
            for name in ("rule_bytes", "device_bytes", "prompt_cache_bytes")
        }
        _cluster.check_agreement(self._allowed_identity() | shapes)
        mesh = build_mesh(self.config)
        tell(f"The mesh is {describe_mesh(mesh)}.")
        if not isinstance(self.allowed, Index) and not self.allowed.on_device:
            tell(f"Masks are made on the host: {self.allowed.host_reason}.")
        if values.model == UNTRAINED:
            tell("The model is the bundled transformer, with seeded, untrained weights.")
        model = (
            _import_factory(values.model)
            if values.model and values.model != UNTRAINED
            else values.model or None
        )
        return Engine.load(self.allowed, EngineOptions.of(limits, model=model, config=mesh, **self.keywords))


def _keywords(values: flags.FlagValues) -> dict[str, Any]:
    """The engine's options, all but `model` and `config`."""
    if values.checkpoint is not None and values.model:
        raise flags.Error("give only one of --checkpoint and --model")
    for_beams = _flags.given(values, *BEAM_DEFAULTS)
    for_samples = _flags.given(values, *SAMPLING_DEFAULTS)
    if for_beams and for_samples:
        raise flags.Error(
            f"--{next(iter(for_beams))} is for beam search, and --{next(iter(for_samples))} for sampling"
        )
    keywords = _flags.given(values, *_PASSED_ON) | for_beams | for_samples
    for name in _flags.given(values, "level_offsets", "beam_size"):
        keywords[name] = _flags.one_or_each(values, name)
    for name, size in _flags.given(values, "rule_bytes", "device_bytes", "prompt_cache_bytes").items():
        keywords[name] = parse_size(f"--{name}", size)
    if values.index is not None and values.json_schema is not None:
        keywords |= {"json_schema": _read_text(values.json_schema), "max_length": values.max_length}
    return keywords


def _read_allowed(values: flags.FlagValues) -> tuple[Index | grammar.Grammar, str]:
    """The index or the grammar, and its digest."""
    kinds = [kind for kind in _KINDS if values[kind].value is not None]
    names_in_json = kinds == ["index", "json_schema"]
    if len(kinds) != 1 and not names_in_json:
        raise flags.Error(f"{'give only one' if kinds else 'missing one'} of --{', --'.join(_KINDS)}")
    if kinds[0] != "index":
        return _read_grammar(values, kinds[0])
    if stray := list(
        _flags.given(values, *(() if names_in_json else ["max_length"]), "grammar_path", "end_token")
    ):
        raise flags.Error(f"--{stray[0]} does not apply to --index")
    index = load_index(values.index)
    return index, index.loaded_as.digest


def _read_grammar(values: flags.FlagValues, kind: str) -> tuple[grammar.Grammar, str]:
    tokenizer = values.tokenizer or values.checkpoint
    if not tokenizer:
        raise flags.Error(f"--{kind} needs --tokenizer or --checkpoint")
    text = values.regex if kind == "regex" else _read_text(values[kind].value)
    options = {"max_length": values.max_length, "path": values.grammar_path, "end_token": values.end_token}
    allowed = _GRAMMAR_MAKERS[kind](text, tokenizer, **options)
    vocabulary = tokenizer_digest(load_tokenizer(tokenizer, values.end_token))
    return allowed, hashlib.sha256(f"{kind} {options} {text!a} {vocabulary}".encode()).hexdigest()


def _read_text(file: str) -> str:
    try:
        return Path(file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text") from None


def _import_factory(name: str) -> Callable[..., Model]:
    """The function that `--model=module:factory` names."""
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


def check_requests(
    file: RequestFile, check: Callable[[Request, int], ReadyRequest], minute: int
) -> list[ReadyRequest]:
    """A request that any process refuses, such as a filter that is too slow for one, is refused by all.

    The rules' time is process 0's `minute`.
    """
    minute = int(_cluster.gather(np.array(minute, np.int32))[0])
    checked = []
    problem = None
    try:
        for number, (line, request) in enumerate(zip(file.lines, file.requests, strict=True)):
            with file.naming(line), stopped_clock(minute):
                checked.append(check(request, number))
    except ValueError as error:
        problem = str(error)
    if problem := _cluster.first_problem(problem):
        _cluster.fail_together(problem)
    return checked


def check_same_work(identity: dict[str, str], requests: Sequence[ReadyRequest]) -> None:
    """Every process of a job must have the same model, options and requests."""
    if jax.process_count() == 1:
        return
    total = hashlib.sha256()
    for ready in requests:
        total.update(ready.request.digest() + ready.tokens.tobytes())
    _cluster.check_agreement(identity | {"requests": total.hexdigest()})


def tell(message: str) -> None:
    """Prints a remark once, however many processes there are."""
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
