"""Answers a question with names from a list.

python -m examples.language.from_list --names=cities500.tsv.gz --question="What is the capital of Norway?"
"""

from collections.abc import Sequence

from absl import app, flags, logging

import static_dist as sd
from examples.language.chat import DEFAULT_MODEL, Chat

_NAMES = flags.DEFINE_string(
    "names", None, "A file of lines, or a table with a column of names.", required=True
)
_QUESTION = flags.DEFINE_string("question", "What is the capital of Norway?", "For the model.")
_MODEL = flags.DEFINE_string("model", DEFAULT_MODEL, "A name on the Hugging Face hub, or a folder.")
_BEAMS = flags.DEFINE_integer("beam_size", 5, "How many answers.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    chat = Chat(_MODEL.value)
    index = sd.build_index(sd.read_catalog(_NAMES.value, tokenizer=_MODEL.value))
    example = "Answer with a name and nothing else. What is the capital of Peru?", "Lima"
    result = chat.search(
        sd.beam_search, index, [chat.prompt(*example, _QUESTION.value)], beam_size=_BEAMS.value
    )
    print(f"{len(index):,} names; {result.model_calls} calls of the model.")
    for text, score in zip(chat.texts(result)[0], result.scores[0], strict=False):
        print(f"{score:7.2f}  {text}")


if __name__ == "__main__":
    app.run(main)
