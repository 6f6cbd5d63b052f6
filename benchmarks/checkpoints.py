"""Real checkpoints with added code tokens: our two paths beside transformers' `generate`, and the floor.

python -m benchmarks.checkpoints --catalog=beauty_rqvae.json

The floor is one forward pass of transformers' model over as many tokens as a search must see: the prompt, and
beam × (length - 1). In float32, every search must give the same results. With --decoder=random, nothing is
downloaded: the model has the shape of SmolLM2-135M, and random weights.
"""

import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import tokenizers
from absl import app, flags, logging

import static_dist as sd
from benchmarks import report
from benchmarks.methods import agreement
from static_dist import models, sharding
from static_dist._hub import local_folder
from static_dist.launch.commands._references import RandomLlama

TOKEN_FORMAT = "<{letter}_{code}>"
_TABLES = ("embed_tokens.weight", "shared.weight", "lm_head.weight")
_TOLERANCE = 1e-3

Found = tuple[np.ndarray, np.ndarray]  # the model's tokens [batch, beams, length], and scores [batch, beams]


@dataclasses.dataclass(frozen=True)
class Case:
    model: str  # "decoder" or "t5"
    beam_size: int
    batch_size: int = 1


_CASES = {
    "beam50": Case("decoder", beam_size=50),
    "beam10": Case("decoder", beam_size=10),
    "batch8": Case("decoder", beam_size=10, batch_size=8),
    "batch32": Case("decoder", beam_size=50, batch_size=32),
    "t5": Case("t5", beam_size=50),
    "memory": Case("decoder", beam_size=50),
}


@dataclasses.dataclass(frozen=True)
class Job:
    """A case with its inputs."""

    folder: Path
    ids: np.ndarray
    prompts: np.ndarray  # int32 [batch, tokens]
    beam_size: int
    dtype: str = "float32"
    platform: str = "cpu"

    @functools.cached_property
    def index(self) -> sd.Index:
        return sd.build_index(self.ids, int(self.ids.max()) + 1)

    @functools.cached_property
    def token_map(self) -> np.ndarray:
        if not (self.folder / "tokenizer.json").exists():  # random weights, with the codes after the words
            codes = np.arange(self.index.length * self.index.vocab_size, dtype=np.int32)
            return RandomLlama.vocab_size + codes.reshape(self.index.length, -1)
        return sd.make_token_map(self.index, self.folder, TOKEN_FORMAT)

    @functools.cached_property
    def torch_model(self) -> Any:
        import torch
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        encodes = transformers.AutoConfig.from_pretrained(self.folder).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if encodes else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(self.folder, dtype=getattr(torch, self.dtype))
        return model.to("cuda" if self.platform == "gpu" else "cpu").eval()

    @functools.cached_property
    def torch_prompts(self) -> Any:
        import torch

        return torch.from_numpy(self.prompts).long().to(self.torch_model.device)

    def model_tokens(self, codes: np.ndarray) -> np.ndarray:
        return self.token_map[np.arange(self.index.length), codes]


def add_code_tokens(name: str, folder: Path, ids: np.ndarray) -> Path:
    """Copies a checkpoint in float32, and adds a token for each code that `ids` use, in sorted-string order.

    The new rows are drawn at random like the old ones. Rows near their mean, which transformers would add, would
    give all IDs nearly the same score.
    """
    if name == "random":
        RandomLlama(RandomLlama.vocab_size + ids.shape[1] * (int(ids.max()) + 1)).write(folder)
        return folder
    source = local_folder(name, weights=True)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    known = tokenizer.get_vocab_size()
    spelled = {
        TOKEN_FORMAT.format(letter=chr(ord("a") + level), code=code)
        for level, codes in enumerate(ids.T)
        for code in np.unique(codes)
    }
    added = tokenizer.add_tokens(sorted(spelled))
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((source / "tokenizer_config.json").read_bytes())
    settings.pop("added_tokens_decoder", None)  # which transformers would take for the whole list
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((source / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": known + added}))

    weights = {}
    for path in source.glob("model*.safetensors"):
        for key, stored in safetensors.numpy.load_file(path).items():
            weight = stored.astype(np.float32)
            if key.endswith(_TABLES):
                rng = np.random.default_rng(0)  # for each table, so that tied ones stay equal
                rows = rng.normal(weight.mean(0), weight.std(0), (added, weight.shape[1]))
                weight = np.concatenate([weight[:known], rows], dtype=np.float32)
            weights[key] = weight
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _jax(job: Job) -> Callable[[], Found]:
    checkpoint = models.load_checkpoint(job.folder, dtype=job.dtype)
    constraint = sharding.place(job.index)
    model = checkpoint.model(constraint, token_map=job.token_map)
    lengths = np.full(len(job.prompts), job.prompts.shape[1], np.int32)

    @jax.jit
    def search(params: Any, constraint: sd.Constraint, prompts: jax.Array, lengths: jax.Array) -> Any:
        logits, shared, cache = model.prefill(params, prompts, lengths)
        options = {"token_map": model.token_map, "reorder": model.reorder, "step_many": model.step_many}
        return sd.beam_search(
            model.step, shared, cache, constraint, logits, beam_size=job.beam_size, **options
        )

    def run() -> Found:
        result = jax.device_get(search(model.params, constraint, job.prompts, lengths))
        return job.model_tokens(result.tokens), result.scores

    return run


def _pytorch(job: Job) -> Callable[[], Found]:
    import torch

    from static_dist import hf

    constraint = sharding.place(job.index)
    prompts = job.torch_prompts

    def run() -> Found:
        result = hf.beam_search(
            job.torch_model,
            constraint,
            prompts,
            torch.ones_like(prompts),
            beam_size=job.beam_size,
            token_map=job.token_map,
        )
        return job.model_tokens(np.asarray(result.tokens)), np.asarray(result.scores)

    return run


def _generate(job: Job) -> Callable[[], Found]:
    import torch

    model = job.torch_model
    length = job.index.length
    prompts = job.torch_prompts
    before_id = 1 if model.config.is_encoder_decoder else prompts.shape[1]
    following: dict[tuple[int, ...], set[int]] = {}
    for tokens in job.model_tokens(job.ids).tolist():
        for level, token in enumerate(tokens):
            following.setdefault(tuple(tokens[:level]), set()).add(token)
    trie = {prefix: sorted(tokens) for prefix, tokens in following.items()}

    def run() -> Found:
        output = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            # A beam that generate keeps only to fill the width may have left the catalog.
            prefix_allowed_tokens_fn=lambda _, row: trie.get(tuple(row[before_id:].tolist()), [0]),
            num_beams=job.beam_size,
            num_return_sequences=job.beam_size,
            max_new_tokens=length,
            length_penalty=0.0,
            do_sample=False,
            output_scores=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[:, before_id:].reshape(len(prompts), job.beam_size, length)
        return tokens.cpu().numpy(), output.sequences_scores.reshape(len(prompts), -1).float().cpu().numpy()

    return run


def floor(job: Job) -> Callable[[], None]:
    import torch

    model = job.torch_model
    prompts = job.torch_prompts
    fed = prompts.new_ones((len(prompts), job.beam_size * (job.index.length - 1)))
    if model.config.is_encoder_decoder:
        inputs = {"input_ids": prompts, "decoder_input_ids": torch.cat([fed[:, :1], fed], 1)}
    else:
        inputs = {"input_ids": torch.cat([prompts, fed], 1)}

    @torch.inference_mode()
    def run() -> None:
        model(**inputs, use_cache=False).logits[0, 0, 0].item()  # which waits for a GPU

    return run


_METHODS: dict[str, Callable[[Job], Callable[[], Found | None]]] = {
    "jax": _jax,
    "pytorch": _pytorch,
    "generate": _generate,
    "floor": floor,
}


def _check_same(method: str, found: Found, expected: Found) -> float:
    """The largest difference of a score. IDs whose scores are within the tolerance may swap places."""
    difference = 0.0
    for tokens, scores, other_tokens, other_scores in zip(*found, *expected, strict=True):
        others = dict(zip(map(tuple, other_tokens), other_scores, strict=True))
        if set(map(tuple, tokens)) != set(others):
            raise AssertionError(f"{method} found other IDs than the first method")
        by_id = [others[tuple(one_id)] for one_id in tokens]
        difference = max(difference, np.abs(scores - by_id).max(), np.abs(scores - other_scores).max())
    if not difference <= _TOLERANCE:
        raise AssertionError(f"{method}'s scores differ by {difference} from the first method's")
    return float(difference)


def _time(job: Job, methods: Sequence[str], rounds: int, generate_rounds: int) -> report.Rows:
    """The methods take turns. `generate` is slow, so it takes part in fewer rounds, and warms up only on a GPU."""
    print(f"\n{report.use_platform(job.platform)}", flush=True)
    runs = {method: _METHODS[method](job) for method in methods}
    seconds: dict[str, list[float]] = {method: [] for method in methods}
    found = {}
    with_generate = {1 + turn * rounds // generate_rounds for turn in range(generate_rounds)}
    if job.platform == "gpu" and "generate" in runs:
        runs["generate"]()
    for turn in range(rounds + 1):
        for method, run in runs.items():
            if method != "generate" or turn in with_generate:
                started = time.perf_counter()
                found[method] = run()
                seconds[method].append(time.perf_counter() - started)
    firsts = {method: times.pop(0) for method, times in seconds.items() if method != "generate"}
    medians = {method: float(np.median(times)) for method, times in seconds.items()}
    searches = {method: found[method] for method in methods if found[method] is not None}
    rows = []
    for method, times in seconds.items():
        row = {"method": method, "s": medians[method], "least_s": min(times), "most_s": max(times)}
        row |= {"runs": len(times), "first_call_s": firsts.get(method, "")}
        if "generate" in medians:
            row["× faster than generate"] = medians["generate"] / medians[method]
        if "floor" in medians:
            row["× floor"] = medians[method] / medians["floor"]
        if method in searches and job.dtype != "float32":
            row["same_ids"] = agreement(next(iter(searches.values()))[0], searches[method][0])
        elif method in searches:
            row["score_difference"] = _check_same(method, searches[method], next(iter(searches.values())))
        rows.append(row)
    return rows


def _peak_memory(job: Job, method: str) -> dict[str, Any]:
    report.use_platform(job.platform)
    _METHODS[method](job)()
    unit = 1 if sys.platform == "darwin" else 1024
    return {"method": method, "peak_MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6}


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """A child's peak memory starts from its parent's, so all large work is done in children."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _define_flags() -> None:
    flags.DEFINE_string(
        "catalog", None, 'A JSON file of IDs, such as {"0": [228, 220, 159, 91]}.', required=True
    )
    usual = [name for name in _CASES if name != "batch32"]
    flags.DEFINE_list("cases", usual, "memory is beam50's peak, a process a method. batch32 is for a GPU.")
    flags.DEFINE_list("methods", list(_METHODS), "The methods to run. All but jax need the torch extra.")
    flags.DEFINE_string(
        "decoder", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama-like checkpoint, or 'random'."
    )
    flags.DEFINE_string("t5", "google/flan-t5-small", "A T5 checkpoint.")
    flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The weights' type, for every method.")
    flags.DEFINE_enum("platform", "cpu", ["cpu", "gpu"], "Where every method runs.")
    flags.DEFINE_integer("prompt_tokens", 128, "The length of each prompt.", lower_bound=1)
    flags.DEFINE_integer("rounds", 7, "Timed runs of each method.", lower_bound=1)
    flags.DEFINE_integer("generate_rounds", 2, "Timed runs of generate.", lower_bound=1)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    given = flags.FLAGS
    for flag, known in (("cases", _CASES), ("methods", _METHODS)):
        if unknown := set(given[flag].value) - set(known):
            raise app.UsageError(f"--{flag} takes {', '.join(known)}, not {unknown.pop()!r}")
    ids = np.array(list(json.loads(Path(given.catalog).read_bytes()).values()))
    with tempfile.TemporaryDirectory() as scratch:
        for name in given.cases:
            case = _CASES[name]
            source = given[case.model].value
            folder = Path(scratch, case.model)
            if not folder.exists():
                _in_new_process(add_code_tokens, source, folder, ids)
            # Each prompt is a history of random items.
            job = Job(folder, ids, np.empty(0), case.beam_size, given.dtype, given.platform)
            items = np.random.default_rng(0).choice(ids, (case.batch_size, given.prompt_tokens))
            prompts = job.model_tokens(items).reshape(case.batch_size, -1)[:, : given.prompt_tokens]
            job = dataclasses.replace(job, prompts=prompts)
            if name == "memory":
                rows = [_in_new_process(_peak_memory, job, method) for method in given.methods]
            else:
                rows = _in_new_process(_time, job, given.methods, given.rounds, given.generate_rounds)
            title = f"{name}: {source}, {given.dtype}, beam {case.beam_size}, batch {case.batch_size}"
            print(f"\n## {title}\n\n{report.table(rows)}", flush=True)


if __name__ == "__main__":
    _define_flags()  # here, so that tests can import this file beside others that have such flags
    app.run(main)
