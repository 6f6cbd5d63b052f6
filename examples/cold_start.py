"""Trains without the newest items, adds them to the index, and has the model rank them."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pyarrow
import pyarrow.parquet

import static_dist as sd
from examples.next_item import study
from static_dist.retrieval import Retriever

_KS = (1, study.K)
_NEIGHBOURS_OF = 5


def read_vectors(items: str, text_columns: str, kept: Path | None) -> pyarrow.Table:
    """`item` and `vector`, in the order of the items. The nearest neighbour needs them, and not only their IDs."""
    if kept and kept.exists():
        return pyarrow.parquet.read_table(kept).sort_by("item")
    rows = duckdb.read_parquet(items).select("item", *text_columns.split(",")).order("item").fetchall()
    vectors = sd.embed_texts([", ".join(filter(None, texts)) for _, *texts in rows])
    table = pyarrow.table({"item": [row[0] for row in rows], "vector": list(vectors)})
    if kept:
        pyarrow.parquet.write_table(table, kept)
    return table


def split(events: duckdb.DuckDBPyRelation, share: float, validation: bool) -> tuple[list, set, dict]:
    """The warm items, the cold ones, and each user's items.

    For `validation`, the cold items and their users go unseen, and the newest warm items take their part.
    """
    newest = [
        item for item, _ in events.aggregate("item, min(time) AS age").order("age DESC, item DESC").fetchall()
    ]
    sequences = dict(events.aggregate("user, list(item ORDER BY position)").order("user").fetchall())
    count = max(1, round(share * len(newest)))
    if validation:
        unseen, newest = set(newest[:count]), newest[count:]
        sequences = {user: items for user, items in sequences.items() if unseen.isdisjoint(items)}
    return newest[count:], set(newest[:count]), sequences


def nearest(vectors: dict, cold: list, history: list, excludes: bool) -> study.Ranking:
    """The cold items that are closest to the mean of the user's last few."""
    taste = np.mean([vectors[item] for item in history[-_NEIGHBOURS_OF:]], axis=0)
    order = np.argsort([-vectors[item] @ taste for item in cold])
    return [cold[place] for place in order if not (excludes and cold[place] in history)][: study.K]


def compare(folder: study.Folder, requests: list, vectors: dict, cold: list) -> list[dict[str, str]]:
    # The model finds any new ID unlikely, by amounts that say little. So only the allowed codes compete.
    retriever = Retriever(folder.index, checkpoint=folder.checkpoint, normalize="allowed", batch_size=32)
    rankings = {
        "All items allowed": study.rankings(retriever.retrieve(study.with_keys(requests, subset=None)))
    }
    for excludes in (False, True):
        seen = ", seen excluded" * excludes
        answers = retriever.retrieve(study.with_keys(requests, exclude_history=excludes))
        rankings[f"Constrained{seen}"] = study.rankings(answers)
        rankings[f"Nearest neighbour{seen}"] = [
            nearest(vectors, cold, request["history"], excludes) for request in requests
        ]
    rows = [{"": "Random"} | {f"Recall@{k}": f"{100 * min(1, k / len(cold)):.2f}" for k in _KS}]
    for name, ranked in rankings.items():
        ranks = study.target_ranks(ranked, requests)
        rows.append({"": name} | {f"Recall@{k}": study.with_interval(ranks <= k, "{:.2f}", 100) for k in _KS})
    return rows


def main() -> None:
    parser = study.training_parser(__doc__)
    parser.add_argument("--cold", type=float, default=0.02, help="the share of the items; default: 0.02")
    parser.add_argument("--vectors", type=Path, help="a Parquet file that keeps the vectors for the next run")
    parser.add_argument("--output", type=Path, default="cold-start", help="a new folder; default: cold-start")
    flags = parser.parse_args()
    folder = study.Folder(flags.output)
    folder.path.mkdir(parents=True, exist_ok=True)
    table = read_vectors(flags.items, flags.text_columns, flags.vectors)
    events = study.read_events(flags.interactions)
    warm, cold, sequences = split(events, flags.cold, flags.validation)

    for name, items in {"warm": warm, "cold": cold}.items():
        rows = table.filter(np.isin(table["item"], list(items)))
        rows = rows.append_column("is_cold", [[name == "cold"] * len(rows)])
        pyarrow.parquet.write_table(rows, folder.path / f"{name}.parquet")
    study.run(
        "build",
        catalog=folder.path / "warm.parquet",
        embedding_column="vector",
        subset="cold=is_cold",
        refit=True,
        output=folder.index,
    )
    users = pyarrow.table({"user": [user for user, items in sequences.items() if cold.isdisjoint(items)]})
    study.train(folder, events.join(duckdb.from_arrow(users), "user"), minutes=flags.minutes)
    study.run("update", index=folder.index, add=folder.path / "cold.parquet")

    requests = [
        {"id": user, "history": history, "target": target, "subset": "cold"}
        for user, (*history, target) in sequences.items()
        if history and target in cold
    ]
    (folder.path / "requests.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))

    vectors = dict(zip(table["item"].to_pylist(), table["vector"].to_numpy(), strict=True))
    print(f"{len(cold):,} cold items and {len(requests):,} test users. Percent, with 95% intervals:\n")
    study.print_table(compare(folder, requests, vectors, sorted(cold)))


if __name__ == "__main__":
    main()
