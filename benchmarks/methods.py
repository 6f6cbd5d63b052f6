"""Every method as a `Case`, on one catalog, with its results checked against ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import static_dist as sd
from benchmarks.baselines import bitmap, host_trie, paper_code, paper_layout, ppv
from benchmarks.timing import Case
from benchmarks.workloads import LENGTH, VOCAB_SIZE, lookup_model, lookup_step
from static_dist import sharding
from static_dist._search import unconstrained_search

OURS = "static_dist"
FLOOR = "floor"
UNCONSTRAINED = "unconstrained"
BASELINES: dict[str, Callable[..., Any]] = {
    "paper's layout": paper_layout.prepare,
    **({"paper's code": paper_code.prepare} if paper_code.available() else {}),
    "host trie": host_trie.prepare,
    "PPV exact": ppv.prepare,
    "PPV top 50": functools.partial(ppv.prepare, top=50),
    "bitmap": bitmap.prepare,
}
STATIC = [name for name in BASELINES if name.startswith("paper's")]
_INEXACT = ("PPV top 50", "bitmap")


def ours(constraint: sd.Constraint, table: jax.Array, first: jax.Array, beam_size: int) -> sd.SearchResult:
    return sd.beam_search(lookup_step, table, (), constraint, first, beam_size=beam_size)


def floor(table: jax.Array, first: jax.Array, beam_size: int) -> jax.Array:
    """The model's lookups and their log-sum-exps, each waiting for the last, and nothing else."""
    tokens = jnp.arange(len(first) * beam_size).reshape(len(first), -1)
    totals = jax.nn.logsumexp(first, 1)[:, None]
    for position in range(1, LENGTH):
        totals += jax.nn.logsumexp(lookup_step(table, (), tokens, position)[0], axis=2)
        tokens = tokens * 5 + totals.astype(jnp.int32)
    return totals


def unconstrained(table: jax.Array, first: jax.Array, beam_size: int) -> Any:
    return unconstrained_search(lookup_step, table, (), first, length=LENGTH, beam_size=beam_size)


class Catalog:
    """IDs, with each method's index of them, built when first needed."""

    def __init__(self, ids: np.ndarray, vocab_size: int = VOCAB_SIZE):
        self.ids = ids
        self.vocab_size = vocab_size
        self.index = sd.build_index(ids, vocab_size)
        self.constraint = sharding.place(self.index)
        self._prepared: dict[str, Any] = {}

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        return self.ids[np.argsort(self.ids.astype(">u2").view(f"S{2 * LENGTH}")[:, 0])]

    def bytes_an_item(self, data: Any) -> float:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(data)) / len(self.ids)

    def case(self, setting: str, batch: int = 2, beam_size: int = 70) -> Case:
        """Our search. Every result is checked against the input."""
        arguments = self.constraint, *lookup_model(self.vocab_size, batch)
        notes = {"bytes_an_item": self.bytes_an_item(self.constraint)}
        case = Case(setting, OURS, functools.partial(ours, beam_size=beam_size), arguments, notes)
        found = case.output.tokens[case.output.valid]
        if not len(found) or (self.ids[[rows[0] for rows in self.index.items_batch(found)]] != found).any():
            raise AssertionError(f"{setting}: a result is not in the catalog")
        return case

    def cases(
        self, setting: str, baselines: Sequence[str], batch: int = 2, beam_size: int = 70
    ) -> list[Case]:
        cases = [self.case(setting, batch, beam_size)]
        model = cases[0].arguments[1:]
        expected = cases[0].output.tokens
        for name, function in ((FLOOR, floor), (UNCONSTRAINED, unconstrained)):
            cases.append(Case(setting, name, functools.partial(function, beam_size=beam_size), model))
        for name in baselines:
            if name not in self._prepared:
                search, data = BASELINES[name](self._sorted, self.vocab_size)
                self._prepared[name] = search, jax.device_put(data)
            search, data = self._prepared[name]
            case = Case(setting, name, functools.partial(search, beam_size=beam_size), (data, *model))
            case.notes |= {
                "same_beams": agreement(expected, case.output[0]),
                "bytes_an_item": self.bytes_an_item(data),
            }
            if name == "bitmap":
                case.notes["false_positives"] = bitmap.false_positive_rate(np.asarray(data))
            # Rounding can swap the last beam kept with the first one dropped.
            if name not in _INEXACT and case.notes["same_beams"] < 0.99:
                raise AssertionError(f"{setting}: {name} finds {case.notes['same_beams']:.1%} of our beams")
            cases.append(case)
        return cases


def agreement(expected: np.ndarray, found: np.ndarray) -> float:
    """The share of the valid `expected` IDs [B, K, L] that are among their request's `found` ones."""
    same = (expected[:, :, None] == found[:, None]).all(-1).any(-1)
    return float(same[expected[..., 0] >= 0].mean())
