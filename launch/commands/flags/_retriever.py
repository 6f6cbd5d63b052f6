"""All the flags that make a `Retriever`, for the commands that answer requests."""

import dataclasses
import functools
import hashlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from absl import flags

from static_dist._base import parse_size
from static_dist._index import Index
from static_dist.launch.cluster import _cluster
from static_dist.launch.commands.flags import _cache, _flags, _model, _source, _strategy
from static_dist.retrieval import (
    Retriever,
    _ReadyRequest as ReadyRequest,
    _Request as Request,
    _RequestFile as RequestFile,
)
from static_dist.sharding import (
    _build_mesh as build_mesh,
    _Config as Config,
    _describe_mesh as describe_mesh,
)

_Made = TypeVar("_Made", bound=Retriever)


def define_flags(values: flags.FlagValues) -> None:
    _source.define_flags(values)
    _model.define_flags(values)
    _strategy.define_flags(values)
    batch = "Requests a batch, rounded up to a multiple of the devices that split them; by default 2 each."
    flags.DEFINE_integer("batch_size", None, batch, lower_bound=1, flag_values=values)
    rules = "The most that recent filters and boosts may take of each device, such as 1GB."
    flags.DEFINE_string("rule_bytes", None, rules, flag_values=values)
    index = "The most that the index may take of each device, such as 100MB; the rest is read from its files."
    flags.DEFINE_string("device_bytes", None, index, flag_values=values)
    _flags.define_config(values)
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
        if values.config is None and values.platform is None and values.local_processes is not None:
            config = dataclasses.replace(config, platform="cpu")
        if values.backend == "torch":  # whose model runs on one device
            config = dataclasses.replace(config, takes_all=False)
        keywords = _model.keywords(values) | _strategy.keywords(values) | _flags.given(values, "batch_size")
        for name, size in _flags.given(values, "rule_bytes", "device_bytes").items():
            keywords[name] = parse_size(f"--{name}", size)
        source = _source.read(values)
        if not (values.checkpoint or values.model):
            raise flags.Error(
                "missing --checkpoint or --model; to try the command with random rankings, give --model=untrained"
            )
        return cls(values=values, config=config, source=source, keywords=keywords)

    def source_identity(self) -> dict[str, str]:
        return {"index" if self.values.index else "grammar": self.source.digest}

    def identity(self, retriever: Retriever) -> dict[str, str]:
        """What fixes the answers. The mesh and the batch size do not. It reads every weight."""
        return self.source_identity() | {"model": repr(self.values.model)} | retriever._identity()

    def retriever(self) -> Retriever:
        """Loads the index and the model. Every process of a job must call it."""
        return self.make(Retriever)

    def make(self, kind: Callable[..., _Made]) -> _Made:
        """As `retriever`, where `kind` takes the arguments of `Retriever`."""
        values = self.values
        shapes = {"config": repr(self.config), "batch size": str(values.batch_size)}
        shapes |= {name: str(self.keywords.get(name)) for name in ("rule_bytes", "device_bytes")}
        _cluster.check_agreement(self.source_identity() | shapes)
        allowed = self.source.allowed
        mesh = build_mesh(self.config)
        tell(f"The mesh is {describe_mesh(mesh)}.")
        if not isinstance(allowed, Index) and not allowed.on_device:
            tell(f"Masks are made on the host: {allowed.host_reason}.")
        if values.model == _model.UNTRAINED:
            tell("The model is the bundled transformer, with seeded, untrained weights.")
        if values.model:
            kind = functools.partial(kind, model=_model.import_factory(values.model))
        return kind(allowed, config=mesh, **self.keywords)


def check_requests(file: RequestFile, check: Callable[[Request, int], ReadyRequest]) -> list[ReadyRequest]:
    """A request that any process refuses, such as a filter that is too slow for one, is refused by all."""
    checked = []
    problem = None
    try:
        for number, (line, request) in enumerate(zip(file.lines, file.requests, strict=True)):
            with file.naming(line):
                checked.append(check(request, number))
    except ValueError as error:
        problem = str(error)
    if problem := _cluster.first_problem(problem):
        _cluster.fail_together(problem)
    return checked


def check_same_work(identity: dict[str, str], requests: Sequence[ReadyRequest]) -> None:
    """Every process of a job must have the same model, options and requests."""
    if jax.process_count() == 1:
        return
    total = hashlib.sha256()
    for ready in requests:
        total.update(ready.request.digest() + ready.tokens.tobytes())
    _cluster.check_agreement(identity | {"requests": total.hexdigest()})


def tell(message: str) -> None:
    """Prints a remark once, however many processes there are."""
    if jax.process_index() == 0:
        print(message, file=sys.stderr)
