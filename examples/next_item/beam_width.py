"""How much of the model's true top 10 each beam width finds, what that does for recall, and what it costs."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from examples.next_item import data, study
from examples.next_item.data import Folder, Request
from examples.next_item.study import K
from static_dist.retrieval import Retriever

_CANDIDATES_PER_REQUEST = 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    found: float  # the share of the true top K
    certain: float  # the share of the results that are proved to be in it
    recall: float
    milliseconds: float


def every_prefix_once(folder: Folder) -> Retriever:
    """Scores the whole catalog with no work repeated: each level's beam has room for all of its prefixes."""
    ids = list(data.read_spellings(folder).values())
    prefixes = [len({tuple(one_id[:length]) for one_id in ids}) for length in range(1, len(ids[0]) + 1)]
    beam_size = [*prefixes[:-1], K]
    return Retriever(folder.index, checkpoint=folder.checkpoint, beam_size=beam_size, batch_size=1)


def as_candidates(retriever: Retriever, items: Sequence[int], requests: list[Request]) -> list[study.Ranking]:
    """Scores the whole catalog item by item, in a few lists of candidates for each request."""
    parts = [part.tolist() for part in np.array_split(items, -(-len(items) // _CANDIDATES_PER_REQUEST))]
    ranked = []
    for request in requests:
        answers = retriever.retrieve([request | {"candidates": part} for part in parts])
        results = sorted(
            (result for answer in answers for result in answer["results"]), key=lambda r: -r["score"]
        )
        ranked += study.rankings([{"results": results[:K]}])
    return ranked


def plot(beams: dict[int, Measured], exact: Measured, catalog_milliseconds: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    panels = {
        "found": f"Share of the true top {K} found",
        "recall": f"Recall@{K}",
        "milliseconds": "ms a request",
    }
    for axes, (name, title) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        axes.plot(list(beams), [getattr(each, name) for each in beams.values()], "o-", label="beam search")
        axes.axhline(getattr(exact, name), color="C1", label="--exact")
        whole = catalog_milliseconds if name == "milliseconds" else getattr(exact, name)
        axes.axhline(whole, color="C2", linestyle="--", label="scoring the whole catalog")
        axes.set(title=title, xlabel="beam width", xscale="log")
        axes.set_xticks(list(beams), map(str, beams))
        if name == "milliseconds":
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = study.parser(__doc__, users=1000)
    parser.add_argument("--beam_sizes", type=int, nargs="+", default=[10, 20, 50, 100, 200])
    parser.add_argument("--timed_users", type=int, default=64, help="default: 64")
    parser.add_argument(
        "--catalog_users", type=int, default=8, help="for whom every item is scored; default: 8"
    )
    parser.add_argument("--plot", type=Path, help="a PNG file to write; it needs matplotlib")
    flags = parser.parse_args()
    folder = flags.folder
    requests = study.with_keys(study.read_requests(flags), k=K)
    retriever_with = functools.partial(
        Retriever, folder.index, checkpoint=folder.checkpoint, batch_size=study.BATCH_SIZE
    )

    exact = retriever_with(exact=True)
    exact_answers = exact.retrieve(requests)
    true_top = study.rankings(exact_answers)

    def measure(retriever: Retriever) -> Measured:
        answers = exact_answers if retriever is exact else retriever.retrieve(requests)
        ranked = study.rankings(answers)
        _, milliseconds = study.timed(retriever.retrieve, requests[: flags.timed_users])
        return Measured(
            found=study.share_found(ranked, true_top),
            certain=sum(answer["certain"] for answer in answers)
            / sum(len(answer["results"]) for answer in answers),
            recall=float(np.mean(study.target_ranks(ranked, requests) <= K)),
            milliseconds=milliseconds,
        )

    beams = {width: measure(retriever_with(beam_size=width)) for width in flags.beam_sizes}
    of_exact = measure(exact)

    widest = every_prefix_once(folder)
    whole_catalog = {
        "Whole catalog, each prefix once": lambda some: study.rankings(widest.retrieve(some)),
        "Whole catalog, as candidates": functools.partial(
            as_candidates, exact, list(data.read_spellings(folder))
        ),
    }
    # The prompt is a negligible part of this work, so it is enough to compile for prompts of one padded width.
    few = [number for number, request in enumerate(requests) if 4 <= len(request["history"]) < 8]
    few = few[: flags.catalog_users]
    catalog_times = {}
    for name, rank in whole_catalog.items():
        ranked, catalog_times[name] = study.timed(rank, [requests[number] for number in few], warm_up=1)
        if study.share_found(ranked, [true_top[number] for number in few]) < 1:
            raise SystemExit(f"{name}: the top {K} is not that of the exact search")

    searches = {f"Beam {width}": each for width, each in beams.items()} | {"`--exact`": of_exact}
    rows = [
        {
            "": name,
            f"True top {K} found": f"{each.found:.1%}",
            "Marked certain": f"{each.certain:.1%}",
            f"Recall@{K}": f"{each.recall:.4f}",
            "ms a request": f"{each.milliseconds:.1f}",
        }
        for name, each in searches.items()
    ]
    rows += [{"": name, "ms a request": f"{each:.0f}"} for name, each in catalog_times.items()]
    print(f"{len(requests):,} users of the {flags.split} split:\n")
    study.print_table(rows)
    fastest = min(catalog_times.values())
    print(f"For {len(few)} users, both ways of scoring the whole catalog gave the exact search's top {K}.")
    print(f"The exact search is {fastest / of_exact.milliseconds:.1f} times as fast as the faster of them.")
    if flags.plot:
        plot(beams, of_exact, fastest, flags.plot)


if __name__ == "__main__":
    main()
