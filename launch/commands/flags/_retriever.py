"""All the flags that make a `Retriever`, for the commands that answer requests."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from absl import flags

from static_dist._base import optional
from static_dist._index import Index
from static_dist.launch.cluster import _cluster
from static_dist.launch.commands.flags import _cache, _flags, _model, _source, _strategy
from static_dist.retrieval import Retriever, _untrained_model as untrained_model
from static_dist.sharding import (
    _build_mesh as build_mesh,
    _Config as Config,
    _select_platform as select_platform,
)

_Made = TypeVar("_Made", bound=Retriever)


def define_flags(values: flags.FlagValues) -> None:
    _source.define_flags(values)
    _model.define_flags(values)
    _strategy.define_flags(values)
    batch = "Requests a batch, rounded up to a multiple of the devices that split them; by default 2 each."
    flags.DEFINE_integer("batch_size", None, batch, lower_bound=1, flag_values=values)
    _flags.define_config(values, "cpu-1")
    _cache.define_flags(values)
    _cluster.define_flags(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RetrieverFlags:
    """All that can be read and checked before JAX starts."""

    values: flags.FlagValues
    config: Config
    source: _source.Source
    keywords: dict[str, Any]  # for the Retriever

    @classmethod
    def read(cls, values: flags.FlagValues) -> "RetrieverFlags":
        config = _flags.config(values)
        keywords = _model.keywords(values) | _strategy.keywords(values) | _flags.given(values, "batch_size")
        return cls(values=values, config=config, source=_source.read(values), keywords=keywords)

    def members(self) -> list[_cluster.Member]:
        """The workers to start on this host; none if this process is the whole job."""
        members = _cluster.members(self.values, self.config)
        if self.values.backend == "torch" and any(member.num_processes != 1 for member in members):
            raise ValueError("--backend=torch runs in one process; for several, use --backend=jax")
        return members

    def source_identity(self) -> dict[str, str]:
        return {"index" if self.values.index else "grammar": self.source.digest}

    def identity(self, retriever: Retriever) -> dict[str, str]:
        """What fixes the answers. The mesh and the batch size do not. It reads every weight."""
        return self.source_identity() | {"model": repr(self.values.model)} | retriever._identity()

    def retriever(self, processes: int = 1) -> Retriever:
        """Starts JAX, and loads the index and the model. Every process of a job must call it."""
        return self.make(Retriever, processes)

    def make(self, kind: Callable[..., _Made], processes: int = 1) -> _Made:
        """As `retriever`, where `kind` takes the arguments of `Retriever`."""
        values = self.values
        if values.backend == "torch" and values.checkpoint is not None:
            optional("static_dist.hf", "torch")  # before JAX starts, since it keeps JAX from filling the GPU
        select_platform(self.config, processes)
        shapes = {"config": repr(self.config), "batch size": str(values.batch_size)}
        _cluster.check_agreement(self.source_identity() | shapes)
        allowed = self.source.allowed
        mesh = build_mesh(self.config)
        if not isinstance(allowed, Index) and not allowed.on_device:
            tell(f"Masks are made on the host: {allowed.host_reason}.")
        if values.model:
            kind = functools.partial(kind, model=_model.import_factory(values.model))
        elif values.checkpoint is None:
            tell("No --checkpoint or --model: using the bundled transformer, with seeded, untrained weights.")
            kind = functools.partial(
                kind, model=lambda sizes, _: untrained_model(sizes.length, sizes.vocab_size)
            )
        return kind(allowed, config=mesh, **self.keywords)


def tell(message: str) -> None:
    """Prints a remark once, however many processes there are."""
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
