"""Filters and boosts in the search, against filtering and reranking its results afterwards."""

import dataclasses
import datetime
import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import duckdb
import numpy as np

from examples.next_item import study
from examples.next_item.study import K, Ranking, Request
from static_dist.retrieval import Retriever

_FILTER = "first_review >= $since"
_BOOST = f"CASE WHEN {_FILTER} THEN $bonus ELSE 0 END"
_BOOSTED_SHARE = 0.08
_EXACT = "`--exact`"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rule:
    keys: dict[str, object]  # for a request
    bonuses: Mapping[int, float]  # what it adds to the score of each item; -inf rules one out


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    found: float  # the share of the true top K under the rule
    milliseconds: float


Table = dict[float, dict[str, Measured]]  # by the rule's setting, and then by method


def newest(first_reviews: Mapping[int, datetime.date], share: float) -> tuple[str, set[int]]:
    """The day on which the newest `share` of the items begin, and the items that are first reviewed from then on."""
    since = sorted(first_reviews.values())[-max(1, round(share * len(first_reviews)))]
    return since.isoformat(), {item for item, day in first_reviews.items() if day >= since}


def only_newest(first_reviews: Mapping[int, datetime.date], share: float) -> Rule:
    since, new = newest(first_reviews, share)
    bonuses = {item: 0 if item in new else -np.inf for item in first_reviews}
    return Rule(keys={"where": _FILTER, "values": {"since": since}}, bonuses=bonuses)


def boost_newest(first_reviews: Mapping[int, datetime.date], bonus: float) -> Rule:
    since, new = newest(first_reviews, _BOOSTED_SHARE)
    bonuses = {item: bonus if item in new else 0 for item in first_reviews}
    return Rule(keys={"boost": _BOOST, "values": {"since": since, "bonus": bonus}}, bonuses=bonuses)


def afterwards(answers: list[dict], rule: Rule) -> list[Ranking]:
    """Applies the rule to the results of a search that did not know of it."""
    ranked = []
    for answer in answers:
        scores = {
            item: result["score"] + rule.bonuses[item]
            for result in answer["results"]
            for item in result["items"]
        }
        ranked.append(
            sorted((item for item in scores if scores[item] > -np.inf), key=lambda item: -scores[item])
        )
    return ranked


class Comparison:
    def __init__(
        self, retriever_with: Callable[..., Retriever], requests: list[Request], *, timed_users: int
    ):
        self._retriever_with = functools.cache(retriever_with)
        self._requests = requests
        self._timed_users = timed_users
        self._plain = functools.cache(lambda beam_size: self._run({}, beam_size=beam_size))
        self.unproved = 0

    def measure(self, rule: Rule, *, in_search: list[int], after: list[int]) -> dict[str, Measured]:
        """`in_search` and `after` are the beam widths at which to apply the rule in each way."""
        keys = rule.keys | {"k": K}
        answers, milliseconds = self._run(keys, exact=True)
        self.unproved += sum(answer["certain"] < len(answer["results"]) for answer in answers)
        true_top = study.rankings(answers)
        exact = Measured(found=1.0, milliseconds=milliseconds)
        measured = {}
        for beam_size in in_search:
            answers, milliseconds = self._run(keys, beam_size=beam_size)
            found = study.share_found(study.rankings(answers), true_top)
            measured[f"In the search, beam {beam_size}"] = Measured(found=found, milliseconds=milliseconds)
        for beam_size in after:
            answers, milliseconds = self._plain(beam_size)
            found = study.share_found(afterwards(answers, rule), true_top)
            measured[f"Afterwards, beam {beam_size}"] = Measured(found=found, milliseconds=milliseconds)
        return measured | {_EXACT: exact}

    def _run(self, keys: dict[str, object], **options: object) -> tuple[list[dict], float]:
        retrieve = self._retriever_with(**options).retrieve
        requests = study.with_keys(self._requests, **keys)
        _, milliseconds = study.timed(retrieve, requests[: self._timed_users])
        return retrieve(requests), milliseconds


def print_table(table: Table, heading: str, setting_format: str) -> None:
    study.print_table(
        [
            {heading: format(setting, setting_format)}
            | {name: f"{each.found:.1%}, {each.milliseconds:.1f} ms" for name, each in methods.items()}
            for setting, methods in table.items()
        ]
    )


def plot(filters: Table, boosts: Table, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    columns = [
        (filters, "share of the catalog that passes the filter", "log", ".1%"),
        (boosts, f"boost for the newest {_BOOSTED_SHARE:.0%} of the items", "linear", "g"),
    ]
    for (found, times), (table, label, scale, tick_format) in zip(
        figure.subplots(2, 2).T, columns, strict=True
    ):
        for method in next(iter(table.values())):
            style = {
                "label": method.strip("`"),
                "marker": "o",
                "linestyle": "--" if "After" in method else "-",
            }
            found.plot(list(table), [methods[method].found for methods in table.values()], **style)
            times.plot(list(table), [methods[method].milliseconds for methods in table.values()], **style)
        found.set(ylabel=f"share of the true top {K} found", ylim=(0, 1.05))
        times.set(ylabel="ms a request", yscale="log")
        for axes in (found, times):
            axes.set(xlabel=label, xscale=scale)
            axes.set_xticks(list(table), [format(setting, tick_format) for setting in table])
        found.legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = study.parser(__doc__, users=200)
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.5, 0.1, 0.02, 0.005], help="that pass a filter"
    )
    parser.add_argument("--boosts", type=float, nargs="+", default=[1, 3, 5])
    parser.add_argument("--timed_users", type=int, default=32, help="default: 32")
    parser.add_argument("--plot", type=Path, help="a PNG file to write; it needs matplotlib")
    flags = parser.parse_args()
    folder = flags.folder

    first_reviews = dict(duckdb.read_parquet(str(folder.catalog)).select("item, first_review").fetchall())
    retriever_with = functools.partial(
        Retriever, folder.index, checkpoint=folder.checkpoint, batch_size=study.BATCH_SIZE
    )
    requests = study.read_requests(folder)[: flags.users]
    comparison = Comparison(retriever_with, requests, timed_users=flags.timed_users)

    print(f"{len(requests):,} users. The share of the true top {K} found, and the time:\n")
    filters = {
        share: comparison.measure(only_newest(first_reviews, share), in_search=[20], after=[20, 200])
        for share in flags.shares
    }
    print_table(filters, "Items that pass", ".1%")
    boosts = {
        bonus: comparison.measure(boost_newest(first_reviews, bonus), in_search=[20, 50], after=[20, 50])
        for bonus in flags.boosts
    }
    print_table(boosts, "Boost", "g")
    print(f"Answers of the exact search that its widest beam did not prove: {comparison.unproved}.")
    if flags.plot:
        plot(filters, boosts, flags.plot)


if __name__ == "__main__":
    main()
