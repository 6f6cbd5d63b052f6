"""How much of the model's true top 10 each beam width finds, what that does for recall, and what it costs."""

import dataclasses
import functools
from pathlib import Path

import duckdb
import numpy as np

import static_dist as sd
from examples.next_item import study
from examples.next_item.study import Folder, K
from static_dist.retrieval import Retriever


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    found: float  # the share of the true top K
    certain: float  # the share of the results that are proved to be in it
    recall: float
    milliseconds: float


def every_prefix_once(folder: Folder) -> Retriever:
    """Scores the whole catalog with no work repeated: each level's beam has room for all of its prefixes."""
    items = duckdb.read_parquet(str(folder.catalog)).select("item").fetchnumpy()["item"]
    ids = [one_id for [one_id] in sd.load_index(folder.index).ids_of_batch(items)]
    prefixes = [len({tuple(one_id[:length]) for one_id in ids}) for length in range(1, len(ids[0]) + 1)]
    beam_size = [*prefixes[:-1], K]
    return Retriever(folder.index, checkpoint=folder.checkpoint, beam_size=beam_size, batch_size=1)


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
    requests = study.with_keys(study.read_requests(folder)[: flags.users], k=K)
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

    few = requests[: flags.catalog_users]
    answers, catalog_milliseconds = study.timed(every_prefix_once(folder).retrieve, few, warm_up=1)
    if study.share_found(study.rankings(answers), true_top[: len(few)]) < 1:
        raise SystemExit(f"the whole catalog's top {K} is not that of the exact search")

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
    rows.append({"": "Scoring the whole catalog", "ms a request": f"{catalog_milliseconds:.0f}"})
    print(f"{len(requests):,} users:\n")
    study.print_table(rows)
    print(f"For {len(few)} users, scoring the whole catalog gave the exact search's top {K}.")
    if flags.plot:
        plot(beams, of_exact, catalog_milliseconds, flags.plot)


if __name__ == "__main__":
    main()
