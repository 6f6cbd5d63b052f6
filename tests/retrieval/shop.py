"""A small catalog with fields, random requests for it, and their answers by brute force in plain Python."""

import collections
import dataclasses
import functools

import numpy as np
import pytest

import static_dist as sd
from tests import reference
from tests.launch.models import toy_logits

VOCAB_SIZE = 12
END_TOKEN = VOCAB_SIZE - 1


@dataclasses.dataclass(frozen=True)
class Item:
    name: str
    codes: tuple
    price: float | None
    brand: str | None
    tags: list
    subsets: frozenset


class Shop:
    """Many of its items share an ID."""

    def __init__(self, *, varying=False, count=250, seed=0):
        rng = np.random.default_rng(seed)
        self.end = (END_TOKEN,) if varying else ()
        self.items = [
            Item(
                name=f"item-{row}",
                codes=tuple(rng.integers(0, 7, rng.choice([1, 2, 3, 3, 3]) if varying else 3).tolist()),
                price=None if rng.random() < 0.1 else float(rng.integers(1, 50)),
                brand=None if rng.random() < 0.1 else f"brand-{rng.integers(5)}",
                tags=[tag for tag in "abcd" if rng.random() < 0.3],
                subsets=frozenset(name for name in ("new", "near") if rng.random() < 0.7),
            )
            for row in range(count)
        ]
        self.names = [item.name for item in self.items]

    @functools.cached_property
    def index(self):
        return sd.build_index(
            [list(item.codes) for item in self.items],
            VOCAB_SIZE,
            item_ids=self.names,
            subsets={name: [name in item.subsets for item in self.items] for name in ("new", "near")},
            fields={
                name: [getattr(item, name) for item in self.items] for name in ("price", "brand", "tags")
            },
            end_token=END_TOKEN if self.end else None,
        )

    def requests(self, count, seed):
        rng = np.random.default_rng(seed)

        def some_items(count):
            return rng.choice(self.names, count).tolist()

        options = {
            "subset": lambda: ["new", ["near"], ["new", "near"]][rng.integers(3)],
            "exclude": lambda: [*some_items(60), "unknown"],
            "allow": lambda: some_items([0, 3, 150][rng.integers(3)]),
            "prefix": lambda: [int(rng.integers(7))],
            "where": lambda: "price < $most",
            "boost": lambda: "price * $weight",
            "k": lambda: int(rng.integers(1, 9)),
            "max_per": lambda: [{"brand": 1}, {"tags": 2}, {"brand": 2, "tags": 1}][rng.integers(3)],
            "fields": lambda: ["price", "tags"],
        }
        requests = []
        for number in range(count):
            request = {"id": number, "prompt": rng.integers(0, 999, 3).tolist()}
            request |= {key: make() for key, make in options.items() if rng.random() < 0.3}
            if "where" in request:
                request["values"] = {"most": int(rng.integers(2, 50))}
            if "boost" in request:
                request["values"] = request.get("values", {}) | {"weight": float(rng.choice([-0.125, 0.25]))}
            requests.append(request)
        return requests

    def allows(self, request, item):
        subsets = request.get("subset", [])
        prefix = tuple(request.get("prefix", ()))
        return (
            item.subsets >= {*([subsets] if isinstance(subsets, str) else subsets)}
            and item.name not in request.get("exclude", ())
            and item.name in request.get("allow", [item.name])
            and item.name in request.get("candidates", [item.name])
            and item.codes[: len(prefix)] == prefix
            and (
                "where" not in request or (item.price is not None and item.price < request["values"]["most"])
            )
        )

    def ranked(self, request, k=None):
        """The results that an answer should have, to compare with `comparable`."""
        logits_after = toy_logits(VOCAB_SIZE, request["prompt"])
        sharing = collections.defaultdict(list)
        for item in self.items:
            if self.allows(request, item):
                sharing[item.codes].append(item)
        scored = []
        for codes, items in sharing.items():
            steps = enumerate(codes + self.end)
            log_prob = sum(reference.log_softmax(logits_after(codes[:at]))[code] for at, code in steps)
            weight = request["values"]["weight"] if "boost" in request else 0
            scored.append((codes, items, log_prob, max((item.price or 0) * weight for item in items)))

        results = []
        used = collections.Counter()
        for codes, items, log_prob, boost in sorted(scored, key=lambda each: -each[2] - each[3]):
            values = {("brand", item.brand) for item in items if item.brand}
            values |= {("tags", tag) for item in items for tag in item.tags}
            if any(used[value] == request.get("max_per", {}).get(value[0]) for value in values):
                continue
            used.update(values)
            result = {
                "tokens": list(codes),
                "score": pytest.approx(log_prob + boost, abs=1e-4),
                "items": {item.name for item in items},
            }
            if "boost" in request:
                result |= {"model_score": pytest.approx(log_prob, abs=1e-4), "boost": pytest.approx(boost)}
            if "fields" in request:
                result["fields"] = {item.name: {"price": item.price, "tags": item.tags} for item in items}
            results.append(result)
        return results[: request.get("k", k)]


def comparable(answer):
    """Its results, without the order of the items that share an ID."""
    results = []
    for result in answer["results"]:
        results.append(result | {"items": set(result["items"])})
        if "fields" in result:
            results[-1]["fields"] = dict(zip(result["items"], result["fields"], strict=True))
    return results
