"""Check this machine's results against plain NumPy, and time them."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import static_dist as sd
from static_dist import sharding
from static_dist.launch.commands import _references
from static_dist.launch.commands._references import Found, RandomLlama
from static_dist.launch.commands.flags import _flags

_LENGTH = 8
_CODES = 2048
_STATES = 1021  # of the table that stands in for a model
_BATCH = 4
_MODEL_LENGTH = 4
_MODEL_CODES = 256
_MODEL_BEAMS = 20
_TIMED_SECONDS = 1
_SMALL_MODEL = RandomLlama(vocab_size=2048, layers=2, width=48, inner_width=64, heads=6)
_HEADER = (
    "| Check | Result | Largest error of a score | First call, s | Later calls, ms |\n|---|---|---|---|---|"
)


@dataclasses.dataclass(frozen=True)
class Case:
    """A search, and what gives each request's right results and their margin, as `_references.beam_search` does."""

    name: str
    search: Callable[[], sd.SearchResult]
    reference: Callable[[int, Found], tuple[Found, float]]  # from the request's number, and what was found
    tolerance: float = 1e-4


def define_flags(values: flags.FlagValues) -> None:
    main = _flags.Topic(values)
    main.string(
        "config",
        "A YAML mesh config, or a bundled one's name. By default the index is split over all devices.",
    )
    main.string("output", "The file for the report.", "static-dist-check.md")
    main.switch("quick", "A small catalog and a tiny model.", False)


def run(values: flags.FlagValues) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room on a GPU for PyTorch
    with open(values.output, "w", encoding="utf-8") as report, tempfile.TemporaryDirectory() as folder:

        def say(text: str) -> None:
            print(text, flush=True)
            print(text, file=report, flush=True)

        started = time.perf_counter()
        if values.config:
            mesh = sharding.load_mesh(values.config)
        else:
            mesh = Mesh(np.array(jax.local_devices())[None], ("data", "index"))
        items, llama = (20_000, _SMALL_MODEL) if values.quick else (2_000_000, RandomLlama())
        say(f"# static-dist check\n\n{describe_machine(list(mesh.devices.flat))}\n")
        say(f"- Mesh: {' × '.join(f'{size} {axis}' for axis, size in mesh.shape.items())}.")
        say(
            f"- Index: {items:,} IDs of {_LENGTH} codes out of {_CODES:,}; batch {_BATCH}; a table as the model."
        )
        say(f"- Checkpoint: a Llama of {llama.layers} layers of width {llama.width}, with random weights;")
        say(
            f"  2 prompts of up to 128 tokens; IDs of {_MODEL_LENGTH} codes; beam {_MODEL_BEAMS}.\n\n{_HEADER}"
        )
        failed = []
        for cases in (_index_cases(mesh, items, Path(folder)), _checkpoint_cases(mesh, llama, Path(folder))):
            for case in cases:
                if isinstance(case, str):
                    say(f"| {case} | | | |")
                    continue
                fault, figures = _measure(case)
                say(f"| {case.name} | {f'**FAILED**: {fault}' if fault else 'ok'} | {figures} |")
                failed += [case.name] if fault else []
        verdict = f"{len(failed)} failed" if failed else "No check failed"
        say(f"\n{verdict}, in {time.perf_counter() - started:.0f} s.")
    if failed:
        raise ValueError(f"these checks failed: {'; '.join(failed)}. The report is in {values.output}")


def describe_machine(devices: Sequence[jax.Device]) -> str:
    """The devices, the host's processor, and the versions that decide what runs on them."""
    cpus = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else []
    host = f"{names[0] if names else platform.machine()}, {os.cpu_count()} cores"
    kind = "CPU" if devices[0].platform == "cpu" else devices[0].device_kind
    versions = f"Python {platform.python_version()}, JAX {jax.__version__}"
    if importlib.util.find_spec("torch"):
        versions += f", PyTorch {importlib.metadata.version('torch')}"
    return f"JAX devices: {len(devices)} × {kind}. Host: {host}. {versions}."


def _measure(case: Case) -> tuple[str | None, str]:
    """What is wrong, if anything, and the last three cells of the case's row."""
    results = []
    seconds: list[float] = []
    while len(seconds) < 4 or (len(seconds) < 200 and sum(seconds[1:]) < _TIMED_SECONDS):
        started = time.perf_counter()
        results.append(jax.block_until_ready(case.search()))
        seconds.append(time.perf_counter() - started)
    first, last = jax.device_get([results[0], results[-1]])
    fault, error = _compare(case, first)
    if not np.array_equal(first.tokens, last.tokens) or not np.array_equal(first.scores, last.scores):
        fault = fault or "a later call gave other results"
    return fault, f"{error:.1e} | {seconds[0]:.1f} | {1000 * np.median(seconds[1:]):.2f}"


def _compare(case: Case, result: sd.SearchResult) -> tuple[str | None, float]:
    """Rounding may keep another beam where the margin is within it, so such a request is not compared."""
    errors = []
    for request, valid in enumerate(result.valid):
        ids = [tuple(tokens) for tokens in result.tokens[request, valid].tolist()]
        found = dict(zip(ids, result.scores[request, valid].tolist(), strict=True))
        expected, margin = case.reference(request, found)
        if sorted(ids) != sorted(expected):
            if margin < case.tolerance:
                continue
            return f"request {request} has other IDs than the reference", np.nan
        if (np.diff(list(found.values())) > 0).any():
            return f"request {request} is not in order of score", np.nan
        errors += [abs(found[one_id] - expected[one_id]) for one_id in ids]
    if not errors:
        return "no request has the reference's IDs", np.nan
    error = float(np.max(errors))
    return (None if error <= case.tolerance else f"a score is off by more than {case.tolerance:g}"), error


def _step(table: jax.Array, path: jax.Array, tokens: jax.Array, position: Any) -> tuple[jax.Array, jax.Array]:
    """The logits depend on the whole prefix, so a cache that does not follow its beam shows."""
    path = (31 * path + tokens) % _STATES
    return table[path], path


@functools.partial(jax.jit, static_argnames="width")
def _search_table(constraint: sd.Constraint, table: jax.Array, width: int) -> sd.SearchResult:
    paths = np.arange(_BATCH, dtype=np.int32)
    return sd.beam_search(_step, table, paths, constraint, table[:_BATCH], beam_size=width)


def _index_cases(mesh: Mesh, count: int, folder: Path) -> Iterator[Case | str]:
    rng = np.random.default_rng(0)
    ids = (rng.zipf(1.2, (count, _LENGTH)) % _CODES).astype(np.int32)  # skewed, as learned IDs are
    ids = ids[np.lexsort(ids.T[::-1])]
    prices = 100 * rng.random(count)
    fresh = rng.random(count) < 0.5
    logits = rng.standard_normal((_STATES, _CODES), np.float32)
    everything = np.ones(count, bool)

    def case(
        name: str,
        constraint: sd.Constraint,
        allowed: np.ndarray = everything,
        *,
        width: int = 70,
        table: np.ndarray = logits,
        boosts: np.ndarray | None = None,
    ) -> Case:
        def reference(request: int, _: Found) -> tuple[Found, float]:
            def model(prefixes: np.ndarray) -> np.ndarray:
                paths = np.full(len(prefixes), request)
                for tokens in prefixes.T:
                    paths = (31 * paths + tokens) % _STATES
                return _references.log_softmax(table[paths])

            own = np.broadcast_to(allowed, (_BATCH, count))[request]
            return _references.beam_search(ids[own], model, width, None if boosts is None else boosts[own])

        placed = jax.device_put(table, NamedSharding(mesh, PartitionSpec()))
        return Case(name, functools.partial(_search_table, constraint, placed, width), reference)

    has_fields = all(map(importlib.util.find_spec, ("duckdb", "pyarrow")))
    fields = {"price": prices} if has_fields else None
    sd.build_index(ids, _CODES, subsets={"fresh": fresh}, fields=fields).save(folder / "index")
    index = sd.load_index(folder / "index")
    whole = sharding.place(index, mesh)
    plain = case("Search, beam 70", whole)
    yield plain
    yield case("Search, beam 512", whole, width=512)
    yield case("Search, all scores tied", whole, table=np.zeros_like(logits))

    # Each request excludes what it would find otherwise.
    exclude = [[item for items in found for item in items] for found in whole.items(plain.search().tokens)]
    kept = np.array([~np.isin(np.arange(count), items) for items in exclude])
    ruled = whole.restrict(subsets=["fresh"] * _BATCH, exclude=exclude)
    yield case("A subset and exclusions", ruled, fresh & kept)
    if has_fields:
        caps = np.geomspace(0.5, 80, _BATCH)
        rules: dict[str, Any] = {
            "where": ["price < $cap"] * _BATCH,
            "values": [{"cap": cap} for cap in caps.tolist()],
        }
        boosted = whole.restrict(**rules, boost=["ln(1 + price)"] * _BATCH)
        yield case("A filter and a boost", boosted, prices < caps[:, None], boosts=np.log1p(prices))
    else:
        yield "A filter and a boost | skipped: needs the tables extra"

    is_new = rng.random(count) < 0.01
    removed = np.flatnonzero(~is_new & ~kept[0])
    older = sd.build_index(ids[~is_new], _CODES, item_ids=np.flatnonzero(~is_new))
    live = sharding.place(older, mesh, spare=int(is_new.sum()))
    live = live.update(remove=removed, add=ids[is_new], item_ids=np.flatnonzero(is_new))
    yield case("Pending additions and removals", live, is_new | kept[0])

    tiered = sharding.place(index, mesh, device_bytes=count // mesh.size)  # a byte an item, of about 14
    yield case("Lower levels on the host", tiered)
    ruled = tiered.restrict(subsets=["fresh"] * _BATCH, exclude=exclude)
    yield case("The same, with a subset and exclusions", ruled, fresh & kept)


def _checkpoint_cases(mesh: Mesh, llama: RandomLlama, folder: Path) -> Iterator[Case | str]:
    if not importlib.util.find_spec("safetensors"):
        yield "Checkpoint | skipped: needs the models extra"
        return
    from static_dist import models

    rng = np.random.default_rng(0)
    ids = np.unique(rng.integers(0, _MODEL_CODES, (100_000, _MODEL_LENGTH)), axis=0)
    index = sd.build_index(ids, _MODEL_CODES)
    offsets = [llama.vocab_size - _MODEL_CODES * level for level in range(_MODEL_LENGTH, 0, -1)]
    prompts = rng.integers(0, llama.vocab_size, (2, 128), np.int32)
    lengths = np.array([128, 37], np.int32)
    weights = llama.write(folder / "model")

    def after_prompt(request: int, prefixes: np.ndarray) -> np.ndarray:
        level = prefixes.shape[1]
        outputs = prefixes + np.array(offsets)[:level]
        logits = llama.logits(weights, prompts[request, : lengths[request]], outputs)
        return _references.log_softmax(logits)[:, offsets[level] : offsets[level] + _MODEL_CODES]

    best = [_references.beam_search(ids, functools.partial(after_prompt, n), _MODEL_BEAMS) for n in range(2)]

    def same_ids(request: int, _: Found) -> tuple[Found, float]:
        return best[request]

    def own_ids(request: int, found: Found) -> tuple[Found, float]:
        """bfloat16 may keep other beams, so it is held only to IDs of the catalog, and to their scores."""
        own = ids[[one_id in found for one_id in map(tuple, ids.tolist())]]
        if len(own) < _MODEL_BEAMS:
            return best[request]
        return _references.beam_search(own, functools.partial(after_prompt, request), _MODEL_BEAMS)

    constraint = sharding.place(index, mesh)
    for dtype, reference, tolerance in (("float32", same_ids, 2e-4), ("bfloat16", own_ids, 0.5)):
        model = models.load_checkpoint(folder / "model", mesh=mesh, dtype=dtype).model(index, offsets=offsets)
        search = jax.jit(functools.partial(_search_checkpoint, model))
        ready = functools.partial(search, model.params, constraint, prompts, lengths)
        yield Case(f"Checkpoint in JAX, {dtype}", ready, reference, tolerance)

    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        yield "Checkpoint in PyTorch | skipped: needs the torch extra"
        return
    import torch
    import transformers

    from static_dist import hf

    device = "cuda" if torch.cuda.is_available() else "cpu"
    transformers.logging.disable_progress_bar()
    module = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32).to(
        device
    )
    tokens = [prompt[:length].tolist() for prompt, length in zip(prompts, lengths, strict=True)]
    options: dict[str, Any] = {"beam_size": _MODEL_BEAMS, "offsets": offsets}
    ready = functools.partial(hf.beam_search, module, constraint, tokens, **options)
    yield Case(f"Checkpoint in PyTorch on {device}, float32", ready, same_ids, 2e-4)


def _search_checkpoint(
    model: Any, params: Any, constraint: sd.Constraint, prompts: jax.Array, lengths: jax.Array
) -> sd.SearchResult:
    logits, shared, cache = model.prefill(params, prompts, lengths)
    options = {"offsets": model.offsets, "reorder": model.reorder, "step_many": model.step_many}
    return sd.beam_search(model.step, shared, cache, constraint, logits, beam_size=_MODEL_BEAMS, **options)
