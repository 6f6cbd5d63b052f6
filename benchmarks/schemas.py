"""Checks both grammar paths against a corpus of JSON Schemas with labelled instances.

python -m benchmarks.schemas --corpus=json_schemas.jsonl

A line is {"name", "schema", "tests": [{"valid", "data"}]}, as in JSONSchemaBench.
"""

import collections
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jsonschema
import numpy as np
import referencing
from absl import app, flags, logging

from static_dist import grammar
from static_dist._catalog._tokenizer import load_tokenizer
from static_dist.grammar._automaton import FINISHED, ROOT

_LENGTH = 4096


def walks(constraint: Any, count: int, rng: np.random.Generator) -> Iterator[list[int]]:
    """Random outputs of a device grammar's table. Each class of tokens is as likely as any other."""
    table = constraint._table
    classes = table.class_of.ravel()[: constraint.vocab_size]
    members = np.split(classes.argsort(), np.bincount(classes).cumsum())
    for _ in range(count):
        state, tokens = ROOT, []
        left = min(constraint.length, table.needs[ROOT] + int(rng.integers(100)))
        while state != FINISHED:
            kind = rng.choice(np.flatnonzero(table.needs[table.next[state]] < left - len(tokens)))
            state, tokens = table.next[state, kind], [*tokens, int(rng.choice(members[kind]))]
        yield tokens[:-1]


def check(cases: Sequence[dict[str, Any]], name: str, path: Any, walk_count: int) -> dict[str, Any]:
    tokenizer, rng = load_tokenizer(name, None), np.random.default_rng(0)
    counts: collections.Counter[str] = collections.Counter(invalid_accepted=0, invalid_walks=0)
    seconds, sizes = [], []
    grammar.from_regex("a", name)  # reads the tokenizer
    for case in cases:
        started = time.perf_counter()
        try:
            constraint = grammar.from_json_schema(case["schema"], name, max_length=_LENGTH, path=path)
        except ValueError:
            counts["refused"] += 1
            continue
        if constraint.on_device:
            seconds.append(time.perf_counter() - started)
            sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(constraint)))
            kind = jsonschema.validators.validator_for(case["schema"])
            validator = kind(case["schema"], registry=referencing.Registry())
            for tokens in walks(constraint, walk_count, rng):
                counts["walks"] += 1
                counts["invalid_walks"] += not validator.is_valid(
                    json.loads(tokenizer.library.decode(tokens))
                )
        texts = [json.dumps(test["data"], ensure_ascii=False) for test in case["tests"]]
        verdicts = [
            (test["valid"], constraint.accepts(tokens))
            for test, tokens in zip(case["tests"], tokenizer.encode(texts), strict=True)
        ]
        counts["on_device" if constraint.on_device else "on_host"] += 1
        counts["invalid_accepted"] += verdicts.count((False, True))
        counts["pass_every_instance"] += all(valid == accepted for valid, accepted in verdicts)
    spread = {"compile_s": seconds, "table_mb": np.divide(sizes, 1e6)} if seconds else {}
    return dict(counts) | {
        f"{what}_median_p90_most": np.percentile(values, [50, 90, 100]).round(3).tolist()
        for what, values in spread.items()
    }


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    cases = [json.loads(line) for line in Path(flags.FLAGS.corpus).read_bytes().splitlines()]
    for path in ("auto", "host"):
        print(path, json.dumps(check(cases, flags.FLAGS.tokenizer, path, 20), indent=1), flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("corpus", None, "The schemas, in JSON Lines.", required=True)
    flags.DEFINE_string("tokenizer", "openai-community/gpt2", "A model's name, or a tokenizer.json.")
    app.run(main)
