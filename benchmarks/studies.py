"""The studies. Those of search time yield groups of cases, and a group is timed in turns."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import static_dist as sd
from benchmarks import building, live, methods, report, timing, workloads
from benchmarks.methods import STATIC, Catalog
from benchmarks.timing import Case
from benchmarks.workloads import LENGTH, VOCAB_SIZE
from static_dist import sharding
from static_dist._search import unconstrained_search
from static_dist.retrieval import untrained_model

Groups = Iterator[list[Case]]


@dataclasses.dataclass(frozen=True)
class Sizes:
    uniform: int = 20_000_000
    clustered: int = 5_000_000
    swept: int = 1_000_000  # items, where the vocabulary or the widest row varies
    items: tuple[int, ...] = (10**5, 10**6, 10**7, 10**8)
    vocabularies: tuple[int, ...] = (256, 2048, 8192, 32_768)
    widths: tuple[int, ...] = (32, 1024, 32_768)
    beams: tuple[int, ...] = (20, 256, 512, 1024)
    batches: tuple[int, ...] = (8, 32, 64)
    shards: tuple[int, ...] = (1, 2, 4, 8)
    seconds: float = 3  # of timing, for each group


QUICK = Sizes(30_000, 30_000, 5000, (1000,), (256,), (300,), (), (), (2,), 0)
_MAX_DENSE_ENTRIES = 2**27  # of the paper's V × V tables, which take 5.4 GB at 32,768 codes


@functools.cache
def catalog(kind: str, count: int) -> Catalog:
    return Catalog(getattr(workloads, kind)(count))


def both(sizes: Sizes) -> dict[str, Catalog]:
    return {kind: catalog(kind, getattr(sizes, kind)) for kind in ("uniform", "clustered")}


def all_methods(sizes: Sizes) -> Groups:
    """Batch 2, beam 70."""
    for kind, made in both(sizes).items():
        yield made.cases(kind, STATIC)
    yield both(sizes)["uniform"].cases(
        "uniform, other methods", [n for n in methods.BASELINES if n not in STATIC]
    )


def beams(sizes: Sizes) -> Groups:
    """Uniform, batch 2."""
    for width in sizes.beams:
        yield both(sizes)["uniform"].cases(str(width), STATIC, beam_size=width)


def batches(sizes: Sizes) -> Groups:
    """Uniform, beam 70."""
    for batch in sizes.batches:
        yield both(sizes)["uniform"].cases(str(batch), STATIC, batch=batch)


def items(sizes: Sizes) -> Groups:
    """Uniform, batch 2, beam 70. The sizes take turns with each other."""
    yield [Catalog(workloads.uniform(count)).case(str(count)) for count in sizes.items]


def vocabulary(sizes: Sizes) -> Groups:
    """Uniform, batch 2, beam 70."""
    for size in sizes.vocabularies:
        baselines = STATIC[:1] if size**2 <= _MAX_DENSE_ENTRIES else []
        yield Catalog(workloads.uniform(sizes.swept, vocab_size=size), size).cases(str(size), baselines)


def widest_row(sizes: Sizes) -> Groups:
    """One wide row at level 2, in the largest vocabulary swept; batch 2, beam 70."""
    size = max(sizes.widths)
    yield [Catalog(workloads.with_wide_row(sizes.swept, w, size), size).case(str(w)) for w in sizes.widths]


def shards(sizes: Sizes) -> Groups:
    """Batch 16, beam 70, on up to 8 devices. One shard is a copy of the index on each."""
    devices = np.array(jax.devices()[: max(sizes.shards)])
    table, first = workloads.lookup_model(VOCAB_SIZE, 16)
    search = functools.partial(methods.ours, beam_size=70)
    cases = []
    for kind, made in both(sizes).items():
        for count in (count for count in sizes.shards if len(devices) % count == 0):
            mesh = Mesh(devices.reshape(-1, count), ("data", "index"))
            placed = sharding.place(made.index, mesh)
            specs = PartitionSpec(), PartitionSpec(mesh.axis_names)
            model = jax.device_put((table, first), tuple(NamedSharding(mesh, spec) for spec in specs))
            held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(placed))
            cases.append(Case(str(count), kind, search, (placed, *model), {"mb_a_device": held / 1e6}))
            np.testing.assert_array_equal(
                cases[-1].output.tokens, search(made.constraint, table, first).tokens
            )
        yield cases
        cases = []


def early_stop(sizes: Sizes) -> Groups:
    """The bundled transformer, after its prompt; batch 2, beam 70."""
    model = untrained_model(LENGTH, VOCAB_SIZE)
    prompts = workloads.uniform(8, seed=1).reshape(2, -1).astype(np.int32)
    first, params, cache = jax.jit(model.prefill)(model.params, prompts, np.full(2, prompts.shape[1]))
    free = functools.partial(unconstrained_search, model.step, length=LENGTH, beam_size=70)
    for kind, made in both(sizes).items():
        cases = [Case(kind, methods.UNCONSTRAINED, free, (params, cache, first))]
        for name, stop in ((methods.OURS, False), ("stop_early", True)):
            search = functools.partial(sd.beam_search, model.step, beam_size=70, stop_early=stop)
            cases.append(Case(kind, name, search, (params, cache, made.constraint, first)))
            cases[-1].notes["model_calls"] = int(cases[-1].output.model_calls)
        if methods.agreement(cases[1].output.tokens, cases[2].output.tokens) < 1:
            raise AssertionError(f"{kind}: stopping early changed the set of results")
        yield cases


def tails(sizes: Sizes) -> Groups:
    """The calls of the model with and without `step_many`; batch 2, beam 70."""
    table, first = workloads.lookup_model(VOCAB_SIZE, 2)
    for kind, made in both(sizes).items():
        cases = []
        for name, step_many in ((methods.OURS, None), ("step_many", workloads.lookup_steps)):
            search = functools.partial(
                sd.beam_search, workloads.lookup_step, beam_size=70, step_many=step_many
            )
            cases.append(Case(kind, name, search, (table, (), made.constraint, first)))
            cases[-1].notes["model_calls"] = int(cases[-1].output.model_calls)
        np.testing.assert_array_equal(cases[0].output.tokens, cases[1].output.tokens)
        np.testing.assert_allclose(cases[0].output.scores, cases[1].output.scores, rtol=1e-6)
        yield cases


def rules(sizes: Sizes) -> Groups:
    """Uniform, batch 2, beam 70."""
    yield [both(sizes)["uniform"].case("plain"), *live.search_cases(sizes.uniform)]


_TIMED: dict[str, Callable[[Sizes], Groups]] = {
    "methods": all_methods,
    **{
        study.__name__: study
        for study in (beams, batches, shards, early_stop, tails, rules, items, vocabulary, widest_row)
    },
}
NAMES = ["build", "updates", *_TIMED]


def rows(name: str, sizes: Sizes) -> report.Rows:
    if name not in _TIMED:
        return {"build": building.build_rows, "updates": live.update_rows}[name](sizes.uniform)
    return [
        row
        for cases in _TIMED[name](sizes)
        for row in report.add_ratios(timing.interleave(cases, sizes.seconds))
    ]


def rows_on_simulated_devices(name: str, sizes: Sizes) -> report.Rows:
    """For a process of its own, since the devices' threads slow every other study down."""
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    return rows(name, sizes)
