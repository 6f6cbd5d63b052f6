"""Runs one cell of the experiment.

python -m examples.cold_start --interactions=beauty_interactions.parquet --items=beauty_items.parquet --cold=0.02
"""

import hashlib
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import static_dist as sd
from examples.cold_start import data, evaluate, recommender, rqvae
from examples.cold_start.embed import embed
from static_dist import sharding

_INTERACTIONS = flags.DEFINE_string(
    "interactions", None, "Parquet or CSV: user, position, item, time.", required=True
)
_ITEMS = flags.DEFINE_string("items", None, "Parquet or CSV: item, and its text.", required=True)
_TEXT = flags.DEFINE_list("text_columns", "title,categories", "The columns of --items to embed.")
_COLD = flags.DEFINE_float("cold", 0.02, "The share of the items that are cold.", 0, 0.5)
_VALIDATION = flags.DEFINE_bool("validation", False, "Tests on the newest warm items, for choosing settings.")
_ENCODER = flags.DEFINE_string("encoder", "Xenova/all-MiniLM-L6-v2", "A sentence encoder with an ONNX build.")
_RQVAE_STEPS = flags.DEFINE_integer("rqvae_steps", 500, "Of training.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 400, "Of training each recommender.", lower_bound=1)
_CONFIG = flags.DEFINE_string("config", "cpu-2x4", "The mesh for decoding.")
_OUTPUT = flags.DEFINE_string("output", "cold-start", "The folder for results and for finished stages.")


def _stage(function: Callable[..., dict[str, np.ndarray]], *inputs: Any) -> dict[str, np.ndarray]:
    """`function(*inputs)`, kept on disk under a digest of the inputs and of the source of its module."""
    source = Path(str(sys.modules[function.__module__].__file__)).read_bytes()
    described = [hashlib.sha256(x.tobytes()).hexdigest() if isinstance(x, np.ndarray) else x for x in inputs]
    digest = hashlib.sha256(source + json.dumps(described).encode()).hexdigest()[:16]
    path = Path(_OUTPUT.value, "stages", f"{function.__name__}-{digest}.npz")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(partial := path.with_suffix(".partial.npz"), allow_pickle=False, **function(*inputs))
        partial.replace(path)
    return dict(np.load(path))


def _run() -> None:
    mesh = sharding.load_mesh(_CONFIG.value)
    table = data.read(_INTERACTIONS.value, _ITEMS.value, _TEXT.value)
    split = data.split(table, _COLD.value, _VALIDATION.value)
    vectors = _stage(embed, table.texts, _ENCODER.value)["vectors"]
    quantized = _stage(rqvae.semantic_ids, vectors, split.warm, _RQVAE_STEPS.value)
    codes = quantized["codes"]
    windows = data.windows(split.train)
    params, masked = (
        _stage(recommender.train, windows, codes, quantized["books"], _STEPS.value, allowed)
        for allowed in (None, split.warm)
    )

    # A few hundred items would be copied to every device; copy_bytes=0 shards them as a large catalog is.
    index = sd.build_index(codes[split.cold], rqvae.CODES, item_ids=split.cold)
    cold = split, codes, sharding.place(index, mesh, copy_bytes=0), mesh
    free = evaluate.unconstrained(params, split, codes)
    rankings = {
        "unconstrained": free,
        "filtered afterwards": evaluate.filtered(free, split.cold),
        "constrained": evaluate.constrained(params, *cold, normalize="vocab"),
        "constrained, seen excluded": evaluate.constrained(
            params, *cold, normalize="vocab", exclude_seen=True
        ),
        "constrained, trained with masks": evaluate.constrained(masked, *cold, normalize="allowed"),
        "nearest neighbour": evaluate.nearest(split, vectors, exclude_seen=False),
        "nearest neighbour, seen excluded": evaluate.nearest(split, vectors, exclude_seen=True),
    }
    hits = {"random": evaluate.random_hits(split)}
    hits |= {name: evaluate.hits(ranked, split.targets) for name, ranked in rankings.items()}
    _report(split, len(index), {name: evaluate.recall(found) for name, found in hits.items()})
    _save_for_decode(table, split, codes, params)


def _report(split: data.Split, distinct: int, recalls: dict[str, dict[str, list[float]]]) -> None:
    sizes = {"cold_items": len(split.cold), "cold_ids": distinct, "test_users": len(split.targets)}
    Path(_OUTPUT.value, "results.json").write_text(json.dumps(sizes | {"recall": recalls}, indent=1))
    print("{cold_items:,} cold items on {cold_ids:,} IDs; {test_users:,} test users.\n".format(**sizes))
    print("| Percent, with 95% intervals | Recall@1 | Recall@10 |\n|---|---|---|")
    for name, recall in recalls.items():
        print(f"| {name} |", *("{:.2f} ({:.2f} to {:.2f}) |".format(*figures) for figures in recall.values()))


def _save_for_decode(table: data.Data, split: data.Split, codes: np.ndarray, params: Any) -> None:
    """The weights, the cold index and the test users' requests, for `static-dist decode`."""
    folder = Path(_OUTPUT.value)
    ids = table.item_ids
    np.savez(folder / "weights.npz", **params)
    sd.build_index(codes[split.cold], rqvae.CODES, item_ids=[ids[n] for n in split.cold]).save(
        folder / "index"
    )
    with (folder / "requests.jsonl").open("w") as file:
        for user, history in enumerate(split.histories):
            prompt = codes[history[-data.HISTORY :]].ravel().tolist()
            print(json.dumps({"id": user, "prompt": prompt, "exclude": [ids[n] for n in history]}), file=file)


def main(_: Sequence[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # or the hub's client reports each request
    try:
        _run()
    except (ValueError, OSError) as error:
        sys.exit(f"cold_start: {error}")


if __name__ == "__main__":
    app.run(main)
