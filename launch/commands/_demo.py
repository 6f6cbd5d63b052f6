"""Run the main job on a made-up catalog."""

import dataclasses
import functools
import time

import jax
import numpy as np
from absl import flags

from static_dist import sharding
from static_dist._base import format_size
from static_dist._index import build_index
from static_dist._search import search_prompts, unconstrained_search
from static_dist.launch.commands.flags import _flags
from static_dist.retrieval import untrained_model
from static_dist.sharding import (
    build_mesh,
    describe_mesh,
    select_platform,
)

_SIMULATED_SHARDS = 8
_ITEMS = 2_000_000
_LENGTH = 4
_VOCAB_SIZE = 256
_BATCH = 8
_BEAMS = 20
_HISTORY_ITEMS = 3


def define_flags(values: flags.FlagValues) -> None:
    _flags.define_config(_flags.Topic(values), otherwise="cpu-8")


def run(values: flags.FlagValues) -> None:
    config = _flags.config(values)
    if values.config is None:
        # The simulated devices must be asked for before JAX starts, and only then is its platform known.
        simulated = dataclasses.replace(config, mesh={"index": _SIMULATED_SHARDS} | config.mesh)
        if select_platform(simulated, 1)[0].platform == "cpu":
            config = simulated
    mesh = build_mesh(config)
    print(f"Mesh     {describe_mesh(mesh)}")

    rng = np.random.default_rng(0)
    catalog = rng.integers(0, _VOCAB_SIZE, (_ITEMS, _LENGTH), np.uint8)
    started = time.perf_counter()
    index = build_index(catalog, _VOCAB_SIZE)
    seconds = time.perf_counter() - started
    print(f"Catalog  {_ITEMS:,} random IDs of {_LENGTH} tokens, indexed in {seconds:.1f} s")
    constraint = sharding.place(index, mesh)
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(constraint))
    print(f"Index    {format_size(index.summary().device_bytes)} in all, {format_size(held)} a device")
    print(f"Model    the bundled transformer, untrained; {_BATCH} requests, beam {_BEAMS}", flush=True)

    model = untrained_model(_LENGTH, _VOCAB_SIZE)
    histories = catalog[rng.integers(0, _ITEMS, (_BATCH, _HISTORY_ITEMS))]
    prompts = histories.reshape(_BATCH, -1).astype(np.int32)
    lengths = np.full(_BATCH, prompts.shape[1], np.int32)
    search = jax.jit(functools.partial(search_prompts, model, beam_size=_BEAMS))
    result = jax.device_get(search(model.params, constraint, prompts, lengths))
    print("\nTop results of the first request:")
    for tokens, score in zip(result.tokens[0, :5], result.scores[0], strict=False):
        items = ", ".join(map(str, index.items(tokens)))
        print(f"  {tokens.tolist()!s:22} score {score:7.3f}   item {items}")

    logits, params, cache = jax.jit(model.prefill)(model.params, prompts, lengths)
    free, _ = unconstrained_search(model.step, params, cache, logits, length=_LENGTH, beam_size=_BEAMS)
    print("\nResults that are in the catalog:")
    for name, found in (("with the constraint", result.tokens), ("without it", np.asarray(free))):
        print(f"  {name:20} {np.isin(_as_numbers(found), _as_numbers(catalog)).mean():7.1%}")


def _as_numbers(ids: np.ndarray) -> np.ndarray:
    """An ID's four codes, a byte each, as one integer."""
    return ids.astype(np.uint8).view(np.uint32)
