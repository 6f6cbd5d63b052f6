"""Constraints over a language model's vocabulary: a list of names, grammars, and the Hugging Face processor.

python -m benchmarks.text --names=all_names.txt.gz
"""

import collections
import functools
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import static_dist as sd
from benchmarks import report, timing
from static_dist import grammar, sharding

_NAMES = flags.DEFINE_string("names", None, "A file of names, one a line.")
_TOKENIZER = flags.DEFINE_string("tokenizer", "openai-community/gpt2", "A model's name, or a tokenizer.json.")
_ONLY = flags.DEFINE_list(
    "only", "names,grammars,processor", "The studies to run. The last needs the torch extra."
)
_SECONDS = flags.DEFINE_float("seconds", 10, "Of timing, for each group.")

_STATES, _STEPS = 64, 32
_BATCH, _BEAMS = 16, 50
_SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}


def _lookup(table: jax.Array, cache: Any, tokens: jax.Array, position: Any) -> Any:
    return table[tokens % _STATES], cache


def _table(vocab_size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_STATES, vocab_size), np.float32)


@functools.cache
def _index() -> tuple[sd.Index, float]:
    if not _NAMES.value:
        raise app.UsageError("this study needs --names")
    started = time.perf_counter()
    return sd.build_index(
        sd.read_catalog(_NAMES.value, tokenizer=_TOKENIZER.value)
    ), time.perf_counter() - started


def names() -> report.Rows:
    def search(constraint: sd.Constraint, table: jax.Array) -> sd.SearchResult:
        return sd.beam_search(_lookup, table, (), constraint, table[:2], beam_size=20)

    index, seconds = _index()
    constraint = sharding.place(index)
    case = timing.Case(
        f"{len(index):,} names", "batch 2, beam 20", search, (constraint, _table(index.vocab_size))
    )
    if not all(index.items_batch(case.output.tokens[case.output.valid])):
        raise AssertionError("a result is not in the list")
    held = sum(leaf.nbytes for leaf in jax.tree.leaves(constraint))
    case.notes |= {"build_s": seconds, "bytes_a_name": held / len(index), "longest": index.length - 1}
    return timing.interleave([case], _SECONDS.value)


def grammars() -> report.Rows:
    """A step is a mask and an advance, along sampled outputs. Each is timed once, so the host's cache is no help."""

    @jax.jit
    def walk(constraint: sd.Constraint, tokens: jax.Array) -> jax.Array:
        def step(state: Any, column: jax.Array) -> Any:
            return constraint.advance(state, column), jax.lax.optimization_barrier(constraint.mask(state))[
                ..., 0
            ]

        return jax.lax.scan(step, constraint.start(*tokens.shape[1:]), tokens)[1]

    device, host = (
        sharding.place(grammar.from_json_schema(_SCHEMA, _TOKENIZER.value, max_length=_STEPS, path=path))
        for path in ("device", "host")
    )
    table, rows = jnp.asarray(_table(device.vocab_size)), []
    for beams in (1, 16, 128):
        times = collections.defaultdict(list)
        for seed in range(6):
            drawn = sd.sample(_lookup, table, (), device, table[:1], key=seed + 10 * beams, num_samples=beams)
            tokens = jax.block_until_ready(drawn.tokens[..., :_STEPS].transpose(2, 0, 1))
            for name, constraint in (("device", device), ("host", host)):
                started = time.perf_counter()
                jax.block_until_ready(walk(constraint, tokens))
                times[name].append(1000 * (time.perf_counter() - started) / _STEPS)
        rows.append(
            {"beams": beams} | {f"{name}, ms a step": np.median(ms[1:]) for name, ms in times.items()}
        )
    return rows


def processor() -> report.Rows:
    """Both mask the same rows, which follow names drawn at random, for as long as most names last."""
    import torch
    import transformers

    from static_dist import hf

    (index, _), rng = _index(), np.random.default_rng(0)
    trie: dict[int, Any] = {}
    for chunk in index._contents.chunks():
        for row in np.split(chunk.ids.flat(), chunk.ids.sizes.cumsum()[:-1]):
            functools.reduce(
                lambda node, token: node.setdefault(token, {}), [*row.tolist(), index.end_token], trie
            )

    def allowed(_: int, row: Any) -> list[int]:
        return list(functools.reduce(lambda node, token: node.get(token, {}), row[1:].tolist(), trie)) or [
            index.end_token
        ]

    drawn = index._contents.built.trie.ids(rng.integers(0, index.num_items, _BATCH * _BEAMS))[:, :7]
    tokens = torch.from_numpy(np.pad(drawn.astype(np.int64), ((0, 0), (1, 0))))
    scores, times = torch.randn(len(tokens), index.vocab_size), collections.defaultdict(list)
    methods = {
        "static_dist": hf.LogitsProcessor(sharding.place(index)),
        "prefix_allowed_tokens_fn": transformers.PrefixConstrainedLogitsProcessor(allowed, _BEAMS),
    }
    for _ in range(4):
        for width in range(1, tokens.shape[1] + 1):
            masked = []
            for name, method in methods.items():
                started = time.perf_counter()
                masked.append(method(tokens[:, :width], scores))
                times[name].append(1000 * (time.perf_counter() - started))
            if not torch.equal(*masked):
                raise AssertionError("the two processors differ")
    steps = {name: np.median(np.reshape(ms, (4, -1))[1:], 0) for name, ms in times.items()}
    return [
        {"method": name, "first_step_ms": ms[0], "later_step_ms": ms[1:].mean(), "all_8_steps_ms": ms.sum()}
        for name, ms in steps.items()
    ]


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    studies = {study.__name__: study for study in (names, grammars, processor)}
    if unknown := set(_ONLY.value) - set(studies):
        raise app.UsageError(f"unknown study {unknown.pop()!r}; --only takes {', '.join(studies)}")
    for name in _ONLY.value:
        print(f"\n## {name}\n\n{report.table(studies[name]())}", flush=True)


if __name__ == "__main__":
    app.run(main)
