"""Does a constraint cost accuracy? Word problems, answered freely, under a schema, and reasoning first.

python -m examples.language.reasoning
"""

import json
import re
from collections.abc import Sequence

import jsonschema
import numpy as np
from absl import app, flags, logging

import static_dist as sd
from examples.language.chat import DEFAULT_MODEL, Chat
from static_dist import grammar

_COUNT = flags.DEFINE_integer("questions", 100, "How many.", lower_bound=1)
_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A name on the Hugging Face hub, or a folder.")
_BUDGET = flags.DEFINE_integer("budget", 48, "Tokens for reasoning.")

_SCHEMA = {"type": "object", "properties": {"answer": {"type": "integer"}}, "required": ["answer"]}
_ASK = 'Give the answer as JSON, with the one key "answer".'
_DELIMITER = "\nJSON:\n"
_ANSWER_TOKENS = 16


def problem(rng: np.random.Generator) -> tuple[str, str, int]:
    """A question of two steps, its working, and its answer."""
    start, more = rng.integers(2, 10, 2).tolist()
    fewer = int(rng.integers(1, start + more))
    things = rng.choice(["apples", "pens", "coins", "books"])
    total = start + more
    left = total - fewer
    question = (
        f"A box holds {start} {things}. We put in {more} more, then take out {fewer}. How many are left?"
    )
    return f"{question} {_ASK}", f"{start} + {more} = {total}. {total} - {fewer} = {left}.", left


def judged(text: str, answer: int) -> tuple[bool, bool]:
    """Whether `text` is valid under the schema, and whether its last number is the answer."""
    try:
        valid = jsonschema.Draft202012Validator(_SCHEMA).is_valid(json.loads(text))
    except ValueError:
        valid = False
    return valid, re.findall(r"-?\d+", text)[-1:] == [str(answer)]


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    rng = np.random.default_rng(0)
    chat = Chat(_MODEL.value)
    (shown, working, known), *problems = (problem(rng) for _ in range(_COUNT.value + 1))
    reply = json.dumps({"answer": known})
    schema = grammar.from_json_schema(_SCHEMA, _MODEL.value, max_length=_ANSWER_TOKENS)
    any_text = grammar.from_regex("(?s).+", _MODEL.value, max_length=_BUDGET.value + _ANSWER_TOKENS)
    reasoned = sd.reason_first(schema, delimiter=chat.encode(_DELIMITER), budget=_BUDGET.value)
    direct = (shown, reply)
    worked = (shown, working + _DELIMITER + reply)
    ways = [
        ("none", (), "unconstrained", any_text),
        ("none", (), "constrained", schema),
        ("none", (), "reasoning first", reasoned),
        ("answer only", direct, "constrained", schema),
        ("worked", worked, "unconstrained", any_text),
        ("worked", worked, "reasoning first", reasoned),
    ]
    print("| Example in the prompt | Output | Valid JSON, % | Right answer, % |\n|---|---|---|---|")
    for kind, example, name, allowed in ways:
        prompts = [chat.prompt(*example, question) for question, _, _ in problems]
        texts = chat.texts(chat.search(sd.sample, allowed, prompts, key=0, temperature=0))
        answers = [text.split(_DELIMITER, 1)[-1] for (text,) in texts]
        verdicts = [judged(text, answer) for text, (_, _, answer) in zip(answers, problems, strict=True)]
        print("| {} | {} | {:.0f} | {:.0f} |".format(kind, name, *100 * np.mean(verdicts, 0)), flush=True)


if __name__ == "__main__":
    app.run(main)
