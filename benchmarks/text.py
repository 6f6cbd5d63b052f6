"""Constraints over a language model's vocabulary: a list of names, grammars, and the Hugging Face processor.

python -m benchmarks.text --names=all_names.txt.gz
"""

import collections
import functools
import time
from collections.abc import Sequence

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

_MODEL_ROWS = 64  # the stand-in model looks its logits up in a table, by the last token
_GRAMMAR_STEPS = 32
_BATCH = 16
_BEAMS = 50
_PROCESSOR_STEPS = 8
_ROUNDS = 4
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


def _lookup(
    table: jax.Array, cache: tuple[()], tokens: jax.Array, position: int | jax.Array
) -> tuple[jax.Array, tuple[()]]:
    return table[tokens % _MODEL_ROWS], cache


def _table(vocab_size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((_MODEL_ROWS, vocab_size), np.float32)


@functools.cache
def _index() -> tuple[sd.Index, float]:
    """The index of the names, and the seconds that it took to build."""
    if not _NAMES.value:
        raise app.UsageError("this study needs --names")
    started = time.perf_counter()
    index = sd.build_index(sd.read_catalog(_NAMES.value, tokenizer=_TOKENIZER.value))
    return index, time.perf_counter() - started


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
        def step(state: object, column: jax.Array) -> tuple[object, jax.Array]:
            mask = jax.lax.optimization_barrier(constraint.mask(state))  # so that all of it is computed
            return constraint.advance(state, column), mask[..., 0]

        return jax.lax.scan(step, constraint.start(*tokens.shape[1:]), tokens)[1]

    device, host = (
        sharding.place(
            grammar.from_json_schema(_SCHEMA, _TOKENIZER.value, max_length=_GRAMMAR_STEPS, path=path)
        )
        for path in ("device", "host")
    )
    table = jnp.asarray(_table(device.vocab_size))
    rows = []
    for beams in (1, 16, 128):
        times = collections.defaultdict(list)
        for seed in range(6):
            drawn = sd.sample(_lookup, table, (), device, table[:1], key=seed + 10 * beams, num_samples=beams)
            tokens = jax.block_until_ready(drawn.tokens[..., :_GRAMMAR_STEPS].transpose(2, 0, 1))
            for name, constraint in (("device", device), ("host", host)):
                started = time.perf_counter()
                jax.block_until_ready(walk(constraint, tokens))
                times[name].append(1000 * (time.perf_counter() - started) / _GRAMMAR_STEPS)
        rows.append(
            {"beams": beams} | {f"{name}, ms a step": np.median(ms[1:]) for name, ms in times.items()}
        )
    return rows


def _nested_dictionaries(index: sd.Index) -> dict[int, dict]:
    """The trie that users of `prefix_allowed_tokens_fn` build."""
    trie: dict[int, dict] = {}
    for chunk in index.contents.chunks():
        for row in np.split(chunk.ids.flat(), chunk.ids.sizes.cumsum()[:-1]):
            node = trie
            for token in [*row.tolist(), index.end_token]:
                node = node.setdefault(token, {})
    return trie


def processor() -> report.Rows:
    """Both mask the same rows, which follow names drawn at random, for as long as most names last."""
    import torch
    import transformers

    from static_dist import hf

    index, _ = _index()
    trie = _nested_dictionaries(index)

    def allowed(request: int, row: torch.Tensor) -> list[int]:
        node = trie
        for token in row[1:].tolist():
            node = node.get(token, {})
        return list(node) or [index.end_token]

    positions = np.random.default_rng(0).integers(0, index.num_items, _BATCH * _BEAMS)
    drawn = index.contents.built.trie.ids(positions)[:, : _PROCESSOR_STEPS - 1]
    tokens = torch.from_numpy(np.pad(drawn.astype(np.int64), ((0, 0), (1, 0))))  # after a prompt of one token
    scores = torch.randn(len(tokens), index.vocab_size)
    times = collections.defaultdict(list)
    methods = {
        "static_dist": hf.LogitsProcessor(sharding.place(index)),
        "prefix_allowed_tokens_fn": transformers.PrefixConstrainedLogitsProcessor(allowed, _BEAMS),
    }
    for _ in range(_ROUNDS):
        for width in range(1, tokens.shape[1] + 1):
            masked = []
            for name, method in methods.items():
                started = time.perf_counter()
                masked.append(method(tokens[:, :width], scores))
                times[name].append(1000 * (time.perf_counter() - started))
            if not torch.equal(*masked):
                raise AssertionError("the two processors differ")
    steps = {name: np.median(np.reshape(ms, (_ROUNDS, -1))[1:], 0) for name, ms in times.items()}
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
