"""`static-dist serve` under load, beside the Retriever alone.

python -m benchmarks.serving --example=FOLDER --parts=example,smollm,updates,soak,overload

FOLDER is what examples/next_item writes: it has checkpoint/, index/ and test.jsonl. Every request has a history of
the same length, so that the Retriever gains nothing by sorting a file. The load comes from this process, on the
server's own cores. The parts:

  example, smollm  throughput and latency against the number of clients, for that model
  updates          answers and delays while the index is updated and rebuilt
  soak             memory and compilations over many requests, with changing filters
  overload         five times as many requests as the server can answer
"""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path

from absl import app, flags, logging

from benchmarks import checkpoints, report
from benchmarks.serving.setup import BATCH_SIZE, CLIENTS, QUICK, Setup, Sizes
from benchmarks.serving.strain import overload, soak, updates
from benchmarks.serving.throughput import against_clients, plot

_PARTS = ("example", "smollm", "updates", "soak", "overload")


def _define_flags() -> None:
    flags.DEFINE_string("example", None, "The folder that examples/next_item wrote.", required=True)
    flags.DEFINE_list("parts", list(_PARTS), "Which to run.")
    flags.DEFINE_string("decoder", "HuggingFaceTB/SmolLM2-135M-Instruct", "The checkpoint for smollm.")
    flags.DEFINE_integer("history_items", 7, "Items in each request's history.", lower_bound=1)
    flags.DEFINE_integer("beam_size", 20, "For the example's model; smollm has half of it.", lower_bound=2)
    flags.DEFINE_string("plot", None, "A PNG file for the parts example and smollm.")
    flags.DEFINE_bool("quick", False, "Small sizes, to see that it runs.")


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    given = flags.FLAGS
    if unknown := set(given.parts) - set(_PARTS):
        raise app.UsageError(f"--parts takes {', '.join(_PARTS)}, not {unknown.pop()!r}")
    sizes = QUICK if given.quick else Sizes()
    tables = {}

    def show(part: str, setup: Setup, rows: report.Rows) -> None:
        tables[part] = rows
        title = f"{part}: beam {setup.beam_size}, histories of {given.history_items}, batches of {BATCH_SIZE}"
        print(f"\n## {title}\n\n{report.table(rows)}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup.read(
            Path(given.example),
            Path(scratch, "index"),
            history_items=given.history_items,
            beam_size=given.beam_size,
        )
        parts = {
            "example": functools.partial(against_clients, count=len(setup.requests)),
            "overload": overload,
            "soak": soak,
            "updates": updates,
        }
        if chosen := [part for part in parts if part in given.parts]:
            with setup.server() as port:
                for part in chosen:
                    show(part, setup, parts[part](setup, port, sizes))
        if "smollm" in given.parts:
            checkpoint = checkpoints.add_code_tokens(given.decoder, Path(scratch, "smollm"), setup.ids)
            setup = dataclasses.replace(setup, checkpoint=checkpoint, beam_size=given.beam_size // 2)
            sizes = dataclasses.replace(sizes, clients=tuple(n for n in sizes.clients if n <= CLIENTS))
            with setup.server() as port:
                show("smollm", setup, against_clients(setup, port, sizes, count=BATCH_SIZE))
    if given.plot and (plotted := {part: tables[part] for part in ("example", "smollm") if part in tables}):
        plot(plotted, Path(given.plot))


if __name__ == "__main__":
    _define_flags()
    app.run(main)
