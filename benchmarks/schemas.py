"""Checks both grammar paths against a corpus of JSON Schemas with labelled instances.

python -m benchmarks.schemas --corpus=json_schemas.jsonl

A line is {"name", "schema", "tests": [{"valid", "data"}]}, as in JSONSchemaBench. It first prints how many of the
device's states a counted character costs, which needs no corpus.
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
from static_dist._hub import load_tokenizer
from static_dist.grammar._compile import Where
from static_dist.grammar._grammar import DeviceGrammar
from static_dist.grammar._regular import _language
from static_dist.grammar._regular._automaton import FINISHED, ROOT, byte_automaton
from static_dist.grammar._schema import _translate

_MAX_LENGTH = 4096


def states_per_character() -> dict[str, int]:
    """The states over bytes that an eleventh character adds to ten."""
    languages = {
        "maxLength": lambda count: _translate.string(most=count),
        r"\w": lambda count: _language.parse(rf"\w{{{count}}}"),
    }
    return {
        name: len(byte_automaton(language(11)).moves) - len(byte_automaton(language(10)).moves)
        for name, language in languages.items()
    }


def random_outputs(constraint: DeviceGrammar, count: int, rng: np.random.Generator) -> Iterator[list[int]]:
    """Random walks of a device grammar's table. Each class of tokens is as likely as any other."""
    table = constraint._table
    classes = table.class_of.ravel()[: constraint.vocab_size]
    tokens_of_class = np.split(classes.argsort(), np.bincount(classes).cumsum())
    for _ in range(count):
        state = ROOT
        tokens: list[int] = []
        length = min(constraint.length, table.tokens_needed[ROOT] + int(rng.integers(100)))
        while state != FINISHED:
            can_finish = table.tokens_needed[table.next[state]] < length - len(tokens)
            token_class = rng.choice(np.flatnonzero(can_finish))
            state = table.next[state, token_class]
            tokens.append(int(rng.choice(tokens_of_class[token_class])))
        yield tokens[:-1]


def check(cases: Sequence[dict[str, Any]], name: str, path: Where, walk_count: int) -> dict[str, object]:
    tokenizer = load_tokenizer(name, None)
    rng = np.random.default_rng(0)
    counts: collections.Counter[str] = collections.Counter(invalid_accepted=0, invalid_walks=0)
    seconds = []
    sizes = []
    for warm_path in ("device", "host"):  # each reads the tokenizer once
        grammar.from_regex("a", name, path=warm_path)
    for case in cases:
        started = time.perf_counter()
        try:
            constraint = grammar.from_json_schema(case["schema"], name, max_length=_MAX_LENGTH, path=path)
        except ValueError:
            counts["refused"] += 1
            continue
        if isinstance(constraint, DeviceGrammar):
            seconds.append(time.perf_counter() - started)
            sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(constraint)))
            draft = jsonschema.validators.validator_for(case["schema"])
            validator = draft(case["schema"], registry=referencing.Registry())
            for tokens in random_outputs(constraint, walk_count, rng):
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
    print("states_per_character", json.dumps(states_per_character()), flush=True)
    if flags.FLAGS.corpus is None:
        return
    cases = [json.loads(line) for line in Path(flags.FLAGS.corpus).read_bytes().splitlines()]
    for path in ("auto", "host"):
        figures = check(cases, flags.FLAGS.tokenizer, path, walk_count=20)
        print(path, json.dumps(figures, indent=1), flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("corpus", None, "The schemas, in JSON Lines.")
    flags.DEFINE_string("tokenizer", "openai-community/gpt2", "A model's name, or a tokenizer.json.")
    app.run(main)
