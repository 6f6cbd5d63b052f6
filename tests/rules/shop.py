"""A catalog that changes, random rules over it, and what those mean in plain Python."""

import collections
import dataclasses
import math

import numpy as np

import static_dist as sd
from tests import reference

BRANDS = ["acme", "o'neil", "zed", None]
TAGS = ["vegan", "new", "sale"]
SUBSETS = ["fresh", "local"]


@dataclasses.dataclass
class Item:
    name: str
    one_id: tuple
    subsets: set
    price: float | None
    brand: str | None
    tags: list


class Shop:
    """Its IDs come from a small pool, so many are shared, and some items have two."""

    def __init__(self, pool, vocab_size, seed, end_token=None):
        self.pool = [tuple(map(int, one_id)) for one_id in pool]
        self.vocab_size = vocab_size
        self.end_token = end_token
        self.rng = np.random.default_rng(seed)
        self.items = []
        self._count = 0

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def some(self, choices, share):
        return [choice for choice in choices if self.rng.random() < share]

    def names(self):
        return sorted({item.name for item in self.items})

    def _price(self):
        return None if self.rng.random() < 0.1 else float(self.rng.integers(0, 50))

    def _additions(self, count):
        new = []
        for _ in range(count):
            self._count += self.rng.random() < 0.9 or not new
            subsets = set(self.some(SUBSETS, 0.7))
            described = (self._price(), self.pick(BRANDS), self.some(TAGS, 0.4))
            new.append(Item(f"item{self._count}", self.pick(self.pool), subsets, *described))
        self.items += new
        return [list(item.one_id) for item in new], {
            "item_ids": [item.name for item in new],
            "subsets": {name: [name in item.subsets for item in new] for name in SUBSETS},
            "fields": {name: [getattr(item, name) for item in new] for name in ("price", "brand", "tags")},
        }

    def build(self, count, **options):
        ids, described = self._additions(count)
        if self.end_token is not None:
            options |= {"end_token": self.end_token, "max_length": max(map(len, self.pool))}
        return sd.build_index(ids, self.vocab_size, **described, **options)

    def changed(self, target):
        """An index or a constraint, after some kinds of change."""
        if self.rng.random() < 0.6:
            gone = self.some(self.names(), 0.05)
            self.items = [item for item in self.items if item.name not in gone]
            target = target.update(remove=gone)
        if self.rng.random() < 0.6:
            ids, described = self._additions(10)
            target = target.update(add=ids, **described)
        if self.rng.random() < 0.6:
            prices = {name: self._price() for name in self.some(self.names(), 0.2)}
            for item in self.items:
                item.price = prices.get(item.name, item.price)
            target = target.update(set_fields={"price": prices})
        if self.rng.random() < 0.4:
            leaving = self.some(self.names(), 0.1)
            for item in self.items:
                item.subsets -= {"fresh"} if item.name in leaving else set()
            target = target.update(leave={"fresh": leaving})
        return target

    def request(self, boosted=True):
        """The values repeat, so that cached rules are met again after changes."""
        request = {}
        if self.rng.random() < 0.5:
            request["subset"] = self.pick(["fresh", ["local"], SUBSETS, []])
        if self.rng.random() < 0.6:
            request["where"] = self.pick(list(CONDITIONS))
        if boosted and self.rng.random() < 0.6:
            request["boost"] = self.pick(list(BOOSTS))
        if self.rng.random() < 0.25:
            request["allow"] = [*self.some(self.names(), self.pick([0, 0.02, 0.5])), "unknown"]
        if self.rng.random() < 0.3:
            one_id = [*self.pick(self.pool), *([] if self.end_token is None else [self.end_token])]
            request["prefix"] = one_id[: self.pick([0, 1, 1, 1, 2, 3, 99])]
            if request["prefix"] and self.rng.random() < 0.2:
                request["prefix"][-1] = int(self.rng.integers(self.vocab_size))
        if self.rng.random() < 0.6:
            request["exclude"] = self.some(self.names(), self.pick([0.02, 0.3, 0.9]))
        choices = {
            "most": [1, 25, 40.5],
            "tag": TAGS,
            "brands": [["o'neil"], BRANDS[:3]],
            "weight": [0.25, -1],
        }
        text = request.get("where", "") + request.get("boost", "")
        request["values"] = {name: self.pick(each) for name, each in choices.items() if f"${name}" in text}
        return request

    def remaining(self, request):
        """For each ID that is left, with its end token, [(item id, boost)], the best first."""
        subset = request.get("subset", [])
        subsets = {subset} if isinstance(subset, str) else set(subset)
        prefix = tuple(request.get("prefix", ()))
        values = request.get("values")
        found = collections.defaultdict(list)
        for item in self.items:
            one_id = item.one_id if self.end_token is None else (*item.one_id, self.end_token)
            boost = BOOSTS[request["boost"]](item, values) if "boost" in request else 0
            if (
                subsets <= item.subsets
                and item.name in request.get("allow", [item.name])
                and item.name not in request.get("exclude", [])
                and one_id[: len(prefix)] == prefix
                and ("where" not in request or CONDITIONS[request["where"]](item, values))
                and boost > -math.inf
            ):
                found[one_id].append((item.name, boost))
        return {
            one_id: _each_once(sorted(items, key=lambda item: -item[1])) for one_id, items in found.items()
        }


def _each_once(items):
    """An item may have two rows with one ID."""
    names = [name for name, _ in items]
    return [item for place, item in enumerate(items) if names.index(item[0]) == place]


def _cheap(item, values):
    return item.price is not None and item.price < values["most"]


CONDITIONS = {
    "price < $most": _cheap,
    "price < $most AND list_contains(tags, $tag)": lambda item, values: (
        _cheap(item, values) and values["tag"] in item.tags
    ),
    "brand IN $brands OR price IS NULL": lambda item, values: (
        item.brand in values["brands"] or item.price is None
    ),
    "NOT brand = 'zed'": lambda item, values: item.brand not in ("zed", None),
}
BOOSTS = {
    "$weight * price": lambda item, values: values["weight"] * (item.price or 0),
    "CASE WHEN len(tags) = 0 THEN -5 ELSE 0 END": lambda item, values: 0 if item.tags else -5,
    "if(brand = 'acme', '-inf'::DOUBLE, len(tags) * 2)": lambda item, values: (
        -math.inf if item.brand == "acme" else 2 * len(item.tags)
    ),
}


def as_arguments(requests, *, without=()):
    """Requests as the lists that `restrict` takes."""
    keys = {"subset", "exclude", "where", "boost", "values", "allow", "prefix"} - set(without)
    return {key.replace("subset", "subsets"): [request.get(key) for request in requests] for key in keys}


def best_below(remaining):
    """For each prefix of an ID that is left, the largest boost below it."""
    best = {}
    for one_id, items in remaining.items():
        for depth in range(len(one_id) + 1):
            best[one_id[:depth]] = max(best.get(one_id[:depth], -math.inf), items[0][1])
    return best


def beam_search(remaining, logits_after, width):
    """[(ID, score with its boost)], best first. With a width of None it drops nothing, and so is brute force."""
    best = best_below(remaining)
    children = reference.children(remaining)
    beams = [((), 0.0)] if remaining else []
    while any(prefix not in remaining for prefix, _ in beams):
        grown = [beam for beam in beams if beam[0] in remaining]
        for prefix, score in beams:
            steps = reference.log_softmax(logits_after(prefix))
            grown += [((*prefix, code), score + steps[code]) for code in children[prefix]]
        beams = sorted(grown, key=lambda beam: (-beam[1] - best[beam[0]], beam[0]))[:width]
    return [(one_id, score + best[one_id]) for one_id, score in beams]
