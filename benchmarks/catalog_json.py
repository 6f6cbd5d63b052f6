"""Samples JSON whose strings are names from a large index, against the same model with no constraint.

static-dist build --catalog=names.txt --tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct --output=names
python -m benchmarks.catalog_json --index=names

Each batch has another request's rules: half of the names at random, less those of the batch before. Every output is
checked. Then a plain sampling loop writes as many tokens. Last, llguidance gets the names as an `enum`.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jsonschema
import numpy as np
from jax import lax

import static_dist as sd
from benchmarks import report
from static_dist import grammar, models, sharding
from static_dist._hub import load_prompt_tokenizer
from static_dist._search import Model, NoConstraint

_QUESTION = 'Name five towns to visit. Answer in JSON, as {"towns": ["...", "..."]}.'
_TOWNS = {"type": "array", "items": {"type": "string", "x-catalog": True}, "uniqueItems": True}
SCHEMA = {
    "type": "object",
    "properties": {"towns": _TOWNS | {"minItems": 3, "maxItems": 5}},
    "required": ["towns"],
    "additionalProperties": False,
}
_ENUM_TRIAL = """
import json, sys, llguidance
source = llguidance.LLMatcher.grammar_from_json_schema({"enum": json.load(sys.stdin)})
matcher = llguidance.LLMatcher(llguidance.LLTokenizer("byte"), source, log_level=0)
matcher.compute_bitmask()
matcher.consume_token(ord('"'))
matcher.compute_bitmask()
print(matcher.get_error().splitlines()[0][:100] if matcher.is_error() else "gives masks")
"""


def unconstrained(
    model: Model, samples: int, after_prompt: Any, key: jax.Array, steps: jax.Array
) -> jax.Array:
    first_logits, params, cache = after_prompt

    def draw(logits: jax.Array, position: Any) -> jax.Array:
        """By the inverse of the distribution, which on a CPU is quicker than `jax.random.categorical`."""
        sums = jax.nn.softmax(logits).cumsum(-1)
        points = jax.random.uniform(jax.random.fold_in(key, position), (1, samples, 1)) * sums[..., -1:]
        return (sums < points).sum(-1, dtype=jnp.int32)

    def step(position: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        logits, cache = model.step(params, carry[1], carry[0], position)
        return draw(logits, position), cache

    assert model.reorder is not None
    cache = model.reorder(cache, lax.optimization_barrier(jnp.zeros((1, samples), jnp.int32)))
    return lax.fori_loop(1, steps + 1, step, (draw(first_logits[:, None], 0), cache))[0]


def as_an_enum(names: list[str]) -> dict[str, Any]:
    """With llguidance's default limits, in a process of its own, since it cannot be interrupted."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    command = [sys.executable, "-c", _ENUM_TRIAL]
    try:
        trial = subprocess.run(command, input=json.dumps(names), capture_output=True, text=True, timeout=120)
        outcome = trial.stdout.strip() or f"exit status {trial.returncode}"
    except subprocess.TimeoutExpired:
        outcome = "no answer in 120 s"
    seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before
    return {"names": len(names), "llguidance": outcome, "CPU s": seconds}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--index", required=True, help="Of texts that are their own item ids.")
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, default=25)
    parser.add_argument("--samples", type=int, default=8, help="In a batch.")
    flags = parser.parse_args(arguments)
    print(report.use_platform("cpu"))
    index = sd.load_index(flags.index)
    names = index.contents.built.trie.item_ids(np.arange(index.num_items)).tolist()
    rng = np.random.default_rng(0)
    allow = rng.choice(np.array(names, object), len(names) // 2, replace=False).tolist()
    allowed = set(allow)
    placed = sharding.place(index)
    started = time.perf_counter()
    schema = grammar.from_json_schema(SCHEMA, flags.checkpoint, catalog=placed)
    print(f"{len(names):,} names; the schema compiles in {time.perf_counter() - started:.1f} s")

    checkpoint = models.load_checkpoint(flags.checkpoint)
    tokenizer = load_prompt_tokenizer(flags.checkpoint)
    chat = [{"role": "user", "content": _QUESTION}]
    tokens = (
        tokenizer.encode_chat(chat)
        if tokenizer.chat_template
        else tokenizer.encode(_QUESTION, add_special_tokens=True)
    )
    held = checkpoint.model(schema)
    free = checkpoint.model(NoConstraint(checkpoint.vocab_size, 257))
    after_prompt, free_start = (
        jax.jit(each.prefill)(each.params, np.array([tokens]), np.array([len(tokens)]))
        for each in (held, free)
    )
    run_free = jax.jit(lambda *arguments: unconstrained(free, flags.samples, *arguments))

    exclude = allow[:1]
    seconds = []
    steps = []
    for batch in range(flags.batches + 1):  # the first compiles, and is not timed
        constraint = schema.over(placed.restrict(allow=[allow], exclude=[exclude]))
        logits, params, cache = after_prompt
        started = time.process_time()
        result = jax.device_get(
            sd.sample(
                held.step,
                params,
                cache,
                constraint,
                logits,
                key=batch,
                num_samples=flags.samples,
                reorder=held.reorder,
            )
        )
        between = time.process_time()
        run_free(free_start, jax.random.key(batch), result.model_calls).block_until_ready()
        seconds.append([between - started, time.process_time() - between])
        steps.append(int(result.model_calls))
        assert result.valid.all()
        values = [json.loads(constraint.text(output)) for output in result.tokens[0]]
        for value in values:
            jsonschema.validate(value, SCHEMA)
            assert allowed.issuperset(value["towns"]) and set(exclude).isdisjoint(value["towns"])
        exclude = [town for value in values for town in value["towns"]]
    print(f"{len(steps) * flags.samples} outputs are valid and name only allowed items, such as {values[0]}")
    ours, plain = 1000 * np.sum(seconds[1:], 0) / sum(steps[1:])
    row = {"steps": sum(steps[1:]), "CPU ms a step": ours, "unconstrained": plain, "ratio": ours / plain}
    print(report.table([row]))
    counts = [*(count for count in (1_000, 10_000, 100_000) if count < len(names)), len(names)]
    print(report.table([as_an_enum(names[:: len(names) // count][:count]) for count in counts]))


if __name__ == "__main__":
    main()
