"""A request whose filter has a new value, on ever larger catalogs, beside an earlier commit's and the whole pass.

python -m benchmarks.new_filters FOLDER [--items=5000000,50000000] [--on_disk]
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

import static_dist.retrieval
from benchmarks import release, report, workloads
from benchmarks.workloads import VOCAB_SIZE

BEAM_SIZE = 70
BOOST = "0.3 * ln(1 + sales)"
_CHUNK = 1_000_000
_USERS = 64
_MOST_PRICE = 100
# In the worst cases all requests are the first user's, and `liking` is that user's logit for an item's first code.
_WORST = {
    "nothing passes": ("price < $value", -1),
    "all that pass lie under a few first codes": ("abs(liking) < $value", 0.012),
    "the model prefers what fails": ("liking < $value", 0),
}
_variants = itertools.count(1)


def stored(folder: Path, kind: str, count: int) -> Path:
    """An index from `folder`, which is built if it is not there."""

    def chunks() -> Iterator[tuple[np.ndarray, None, None, dict[str, np.ndarray]]]:
        first_logits = workloads.lookup_model(VOCAB_SIZE, 1)[1][0]
        for number, start in enumerate(range(0, count, _CHUNK)):
            ids = getattr(workloads, kind)(min(_CHUNK, count - start), seed=number)
            rng = np.random.default_rng([4, number])
            fields = {"price": _MOST_PRICE * rng.random(len(ids))}
            if kind == "clustered":
                fields["sales"] = rng.exponential(100, len(ids)).astype(np.float32)
                fields["liking"] = first_logits[ids[:, 0]]
            yield ids, None, None, fields

    path = folder / f"{kind}-{count}"
    if not path.exists():
        static_dist.build_index_on_disk(chunks(), path, vocab_size=VOCAB_SIZE, num_items=count)
    return path


def retriever(package: ModuleType, path: Path, **options: object) -> Any:
    """With the lookup model. A prompt is the number of a user, and each has first logits of their own."""
    model = package._search.Model(
        params=workloads.lookup_model(VOCAB_SIZE, _USERS),
        prefill=lambda params, prompts, lengths: (params[1][prompts[:, 0]], params[0], ()),
        step=workloads.lookup_step,
        vocab_size=_USERS,
    )
    return package.retrieval.Retriever(path, model=model, beam_size=BEAM_SIZE, **options)


def new_request(where: str, value: float, user: int | None = None, **more: str) -> dict[str, Any]:
    variant = next(_variants)
    prompt = [variant % _USERS if user is None else user]
    return {"prompt": prompt, "where": where, "values": {"value": value + 1e-9 * variant}, **more}


def under(share: float, **more: str) -> Callable[[], dict[str, Any]]:
    return functools.partial(new_request, "price < $value", share * _MOST_PRICE, **more)


def in_turns(
    ways: dict[str, Callable[[dict[str, Any]], Any]], request: Callable[[], dict[str, Any]], rounds: int
) -> dict[str, float]:
    """Each way's median milliseconds for a new request."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _, (name, answer) in itertools.product(range(rounds), ways.items()):
        started = time.perf_counter()
        answer(request())
        times[name].append(1000 * (time.perf_counter() - started))
    return {name: float(np.median(taken)) for name, taken in times.items()}


def answering(retriever: Any) -> Callable[[dict[str, Any]], Any]:
    return lambda request: retriever.retrieve([request])[0]


def by_whole_pass(retriever: Any) -> Callable[[dict[str, Any]], Any]:
    engine = retriever.engine
    return lambda request: (
        next(static_dist.retrieval.run_requests(engine, [engine.check(request, defers=False)])).answer
    )


def in_memory(folder: Path, counts: Sequence[int], commit: str, rounds: int) -> None:
    paths = {count: stored(folder, "clustered", count) for count in counts}
    present = {f"{count:,} items, ms": retriever(static_dist, path) for count, path in paths.items()}
    ways = {name: answering(each) for name, each in present.items()}
    small, *_, large = ways
    for each in present.values():  # which verifies the checksums, as a server does when it starts
        by_whole_pass(each)(under(0.5)())
    rows = []
    with release.earlier_package(commit) as package:
        earlier = {f"{commit}, ms": answering(retriever(package, paths[counts[-1]]))}
        for boost in ({}, {"boost": BOOST}):
            in_turns(ways, under(0.5, **boost), 3)
            request = under(0.01, **boost)()
            assert ways[large](request) == earlier[f"{commit}, ms"](request)
            for share in (0.5, 0.1, 0.01):
                times = in_turns(ways, under(share, **boost), rounds)
                [before] = (
                    times_before := in_turns(earlier, under(share, **boost), 1 if boost else 3)
                ).values()
                ratios = {
                    "large ÷ small": times[large] / times[small],
                    "large ÷ earlier": times[large] / before,
                }
                rows.append({"pass": f"{share:.1%}", "boost": bool(boost), **times, **times_before, **ratios})
    print(report.table(rows), flush=True)

    rows = []
    for (size, each), (case, (where, value)) in itertools.product(present.items(), _WORST.items()):
        both = {"ms": answering(each), "whole pass, ms": by_whole_pass(each)}
        request = functools.partial(new_request, where, value, user=0)
        assert both["ms"](first := request()) == both["whole pass, ms"](first)
        times = in_turns(both, request, 3)
        ratio = times["ms"] / times["whole pass, ms"]
        rows.append({"catalog": size.removesuffix(", ms"), "case": case, **times, "ratio": ratio})
    print(report.table(rows), flush=True)


def on_disk(folder: Path, counts: Sequence[int], rounds: int) -> None:
    """Only the top of each index is on the device. Run it again after it has built them, for its memory alone."""
    paths = {count: stored(folder, "uniform", count) for count in counts}
    ways = {
        f"{count:,} items, ms": answering(retriever(static_dist, path, device_bytes="50MB"))
        for count, path in paths.items()
    }
    small, *_, large = ways
    in_turns(ways, under(0.5), 2)
    rows = []
    for share in (0.5, 0.1, 0.01):
        times = in_turns(ways, under(share), rounds)
        status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
        sizes = {"peak resident, MB": "VmHWM", "not from files, MB": "RssAnon"}
        memory = {name: int(status[key].split()[0]) * 1024 / 1e6 for name, key in sizes.items()}
        rows.append({"pass": f"{share:.0%}", **times, "large ÷ small": times[large] / times[small], **memory})
    print(report.table(rows), flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the indexes are built, and kept for the next run")
    parser.add_argument("--items", default="5000000,50000000", help="the smallest catalog first")
    parser.add_argument(
        "--on_disk", action="store_true", help="uniform IDs, with the lower levels on the host"
    )
    parser.add_argument("--commit", default="e4a8fcf", help="the one to compare with")
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args(arguments)
    print(report.use_platform("cpu"))
    counts = [int(count) for count in options.items.split(",")]
    if options.on_disk:
        on_disk(options.folder, counts, options.rounds)
    else:
        in_memory(options.folder, counts, options.commit, options.rounds)


if __name__ == "__main__":
    main()
