"""Samples JSON that is valid under a schema.

python -m examples.language.with_schema --question="Describe Oslo in JSON."
"""

import json
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags, logging

import static_dist as sd
from examples.language.chat import DEFAULT_MODEL, Chat
from static_dist import grammar

_CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30},
        "country": {"type": "string", "maxLength": 30},
        "population": {"type": "integer"},
        "coastal": {"type": "boolean"},
    },
    "required": ["city", "country", "population", "coastal"],
}
_SCHEMA = flags.DEFINE_string("schema", None, "A file with a JSON Schema; by default, one for a city.")
_QUESTION = flags.DEFINE_string("question", "Describe Oslo in JSON.", "For the model.")
_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A name on the Hugging Face hub, or a folder.")
_SAMPLES = flags.DEFINE_integer("num_samples", 4, "How many answers.")
_LENGTH = flags.DEFINE_integer("max_length", 64, "The most tokens in an answer.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    schema = Path(_SCHEMA.value).read_text(encoding="utf-8-sig") if _SCHEMA.value else json.dumps(_CITY)
    allowed = grammar.from_json_schema(schema, _MODEL.value, max_length=_LENGTH.value)
    chat = Chat(_MODEL.value)
    print("Masks are made on the", "device." if allowed.on_device else f"host: {allowed.host_reason}.")
    prompts = [chat.prompt(_QUESTION.value)]
    result = chat.search(sd.sample, allowed, prompts, key=0, num_samples=_SAMPLES.value, temperature=0.7)
    for text, kept in zip(chat.texts(result)[0], result.log_kept[0], strict=False):
        print(f"log kept {kept:7.2f}  {text}")


if __name__ == "__main__":
    app.run(main)
