"""Answer a file of requests with constrained beam search or sampling."""

import contextlib
import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist import sharding
from static_dist._base import progress_bar
from static_dist._constraint import Constraint
from static_dist._index import Index
from static_dist._search import Model, SearchResult, search_prompts
from static_dist._trie import IndexConstraint
from static_dist.launch import _requests, _transformer
from static_dist.launch._answers import AnswerFile, format_answers
from static_dist.launch._factory import load_model
from static_dist.launch._requests import Request
from static_dist.launch.cluster import _cluster, _supervisor
from static_dist.launch.commands.flags import _flags, _source, _strategy
from static_dist.sharding import (
    _build_mesh as build_mesh,
    _Config as Config,
    _select_platform as select_platform,
)

_Search = Callable[[Sequence[Request]], tuple[SearchResult, Constraint]]


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    _source.define_flags(values)
    string(
        "requests", None, 'JSON Lines: {"id": "u1", "prompt": [3, 17]}, perhaps with "subset" and "exclude".'
    )
    string("output", None, "JSON Lines, an answer a request. The same command resumes an interrupted run.")
    string(
        "model", None, "module:factory, for a static_dist.launch.Model; by default an untrained transformer."
    )
    _strategy.define_flags(values)
    batch = "Requests a batch, rounded up to a multiple of the devices that split them; by default 2 each."
    flags.DEFINE_integer("batch_size", None, batch, lower_bound=1, flag_values=values)
    _flags.define_config(values, "cpu-1")
    _cluster.define_flags(values)


@dataclasses.dataclass(frozen=True)
class _Job:
    values: flags.FlagValues
    config: Config
    source: _source.Source
    requests: list[Request]
    options: dict[str, Any]

    @classmethod
    def read(cls, values: flags.FlagValues) -> "_Job":
        _flags.require(values, "requests", "output")
        config, source = _flags.config(values), _source.read(values)
        contents = source.allowed._contents if isinstance(source.allowed, Index) else None
        requests = _requests.read_requests(values.requests, contents)
        if os.path.exists(values.output) and os.path.samefile(values.requests, values.output):
            raise ValueError("--output would overwrite --requests")
        return cls(values, config, source, requests, _strategy.options(values, source.allowed.length))

    def identity(self) -> dict[str, str]:
        """What fixes the answers. A run may be resumed on another mesh."""
        return {
            "index" if self.values.index else "grammar": self.source.digest,
            "requests": _requests.digest(self.requests),
            "model": repr(self.values.model),
            "options": repr(self.options),
        }


def run(values: flags.FlagValues) -> None:
    if member := _supervisor.assigned_member():
        join = functools.partial(_cluster.join, member, values.start_timeout)
        _supervisor.serve(join, lambda: _decode(_Job.read(values), member.num_processes or 1))
    job = _Job.read(values)
    if members := _cluster.members(values, job.config):
        if not os.path.isfile(values.requests):
            raise ValueError("--requests must be a regular file, since every process reads it")
        given = [values[name].serialize() for name in values if values[name].present]
        _supervisor.supervise(["decode", *given], members)
    else:
        _decode(job, 1)


def _decode(job: _Job, processes: int) -> None:
    values, identity = job.values, job.identity()
    select_platform(job.config, processes)
    _cluster.check_agreement(identity | {"config": repr(job.config), "batch size": str(values.batch_size)})
    mesh, leader = build_mesh(job.config), jax.process_index() == 0
    allowed = job.source.allowed
    if leader and not isinstance(allowed, Index) and not allowed.on_device:
        print(f"Masks are made on the host: {allowed.host_reason}.", file=sys.stderr)
    if values.model:
        model = load_model(values.model, allowed, mesh)
    else:
        model = _transformer.make_model(allowed.length, allowed.vocab_size)
        if leader:
            print(
                "No --model: using the bundled transformer, with seeded, untrained weights.", file=sys.stderr
            )
    _requests.check_prompts(job.requests, values.requests, model.vocab_size)

    with contextlib.ExitStack() as stack:
        answers = stack.enter_context(AnswerFile(values.output, identity)) if leader else None
        search, batch_size = _prepare(job, model, mesh)
        done = int(_cluster.gather(np.array(answers.done if answers else 0, np.int32))[0])
        if leader and done:
            print(f"Resuming after {done:,} answers.", file=sys.stderr)
        bar = stack.enter_context(progress_bar(leader, "decoding", len(job.requests), "requests", done))
        # Batches begin where they would have in one run, so that a resumed run pads them alike.
        starts = range(done - done % batch_size, len(job.requests), batch_size)
        batches = [job.requests[start : start + batch_size] for start in starts]
        for start, batch, found in zip(starts, batches, _one_ahead(search, batches), strict=True):
            if answers:
                lines = format_answers(batch, *found, job.source.tokenizer)[answers.done - start :]
                answers.append(lines)
                bar.update(len(lines))
        if answers:
            answers.finish()
    if leader:
        print(f"Wrote {len(job.requests):,} answers to {values.output}.")


def _prepare(job: _Job, model: Model, mesh: Mesh) -> tuple[_Search, int]:
    """Places the index and the weights, and returns the search of one batch, and that batch's size."""
    constraint = sharding.place(job.source.allowed, mesh)
    everywhere = NamedSharding(mesh, PartitionSpec())
    split = NamedSharding(mesh, PartitionSpec(("data", "index")))
    parts = mesh.shape["data"] * mesh.shape["index"]
    size = parts * -(-(job.values.batch_size or 2 * parts) // parts)
    params = jax.tree.map(lambda leaf: _on_mesh(leaf, everywhere), model.params)
    compiled = jax.jit(functools.partial(search_prompts, model, **job.options), out_shardings=everywhere)
    # Every batch gets the rules that any request uses, so that one program serves them all.
    fields = {"subsets": "subset", "exclude": "exclude"}
    rules = {name: f for name, f in fields.items() if any(getattr(r, f) is not None for r in job.requests)}

    def search(batch: Sequence[Request]) -> tuple[SearchResult, Constraint]:
        padding = [None] * (size - len(batch))
        given: dict[str, Any] = {
            name: [getattr(request, field) for request in batch] + padding for name, field in rules.items()
        }
        restricted = (
            constraint.restrict(**given) if rules and isinstance(constraint, IndexConstraint) else constraint
        )
        width = _requests.padded_width(batch)
        lengths = np.array([len(request.prompt) for request in batch] + [0] * (size - len(batch)), np.int32)

        def rows(at: Any) -> np.ndarray:
            """Asked only for this process's own rows."""
            return _requests.pad(batch, range(size)[at[0]], width)

        prompts = jax.make_array_from_callback((size, width), split, rows)
        counts = jax.make_array_from_callback((size,), split, lengths.__getitem__)
        places = np.array([request.place for request in batch] + [0] * len(padding), np.uint32)
        numbers = jax.make_array_from_callback((size,), split, places.__getitem__)
        return compiled(params, restricted, prompts, counts, numbers), restricted

    return search, size


def _on_mesh(leaf: jax.Array | np.ndarray, everywhere: NamedSharding) -> jax.Array:
    """Copies weights to every device, unless the model has placed them itself."""
    if isinstance(leaf, jax.Array) and leaf.sharding.device_set == everywhere.device_set:
        return leaf
    return jax.make_array_from_callback(np.shape(leaf), everywhere, np.asarray(leaf).__getitem__)


def _one_ahead(
    search: _Search, batches: Sequence[Sequence[Request]]
) -> Iterator[tuple[SearchResult, Constraint]]:
    """Results on the host. The devices run the next batch while the caller writes this one."""
    running = [search(batch) for batch in batches[:1]]
    for following in range(1, len(batches) + 1):
        result, constraint = running.pop()
        result = jax.device_get(result)
        running += [search(batch) for batch in batches[following : following + 1]]
        yield result, constraint
