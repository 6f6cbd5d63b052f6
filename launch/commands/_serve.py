"""Answer requests over HTTP, from an index that may change meanwhile."""

import codecs
import dataclasses
import functools
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import jax
from absl import flags

from static_dist._base import optional, parse_size
from static_dist._index import MAX_ADDED
from static_dist.launch.cluster import _cluster, _start
from static_dist.launch.commands.flags import _cache, _flags, _retriever
from static_dist.launch.commands.flags._retriever import RetrieverFlags
from static_dist.retrieval import _ServingLimits as ServingLimits, _ServingRetriever as ServingRetriever
from static_dist.sharding import _Config as Config

if TYPE_CHECKING:
    from static_dist.launch.server import Settings

TOKEN_VARIABLE = "STATIC_DIST_TOKEN"
_LIMITS = ("max_prompt_tokens", "max_exclude", "spare", "headroom")
_FOR_AN_INDEX = ("max_exclude", "spare", "headroom", "poll_interval", "verify_index")
_EXIT_SECONDS = 5  # for the workers, after the last answer


def define_flags(values: flags.FlagValues) -> None:
    string = functools.partial(flags.DEFINE_string, flag_values=values)
    integer = functools.partial(flags.DEFINE_integer, flag_values=values)
    number = functools.partial(flags.DEFINE_float, flag_values=values)
    limits = ServingLimits()
    string("host", _cluster.LOOPBACK, "The address to listen on; 0.0.0.0 for all of this host's.")
    integer("port", 8000, "0 takes a free one, which is printed.", lower_bound=0, upper_bound=2**16 - 1)
    token = (
        f"A file with a token that clients must send as 'Authorization: Bearer'. By default {TOKEN_VARIABLE}."
    )
    string("token_file", None, token)
    _retriever.define_flags(values)
    values["batch_size"].help = "The most requests in a batch, rounded up as in decode; by default 16."
    longest = "The longest prompt. A higher limit makes the start slower, since more shapes are compiled."
    integer("max_prompt_tokens", limits.max_prompt_tokens, longest, lower_bound=1)
    integer("max_exclude", limits.max_exclude, "The most items that a request may exclude.", lower_bound=1)
    string("max_body_bytes", "4MB", "The largest body of a request.")
    number("body_timeout", 10, "Seconds in which a request's body must arrive.", lower_bound=0.1)
    integer("max_queue", 128, "The most requests held at once. Further ones get status 503.", lower_bound=1)
    integer("stop_timeout", 25, "Seconds to finish the accepted requests after SIGTERM.", lower_bound=1)
    polling = "Seconds between looks at the index's folder; 0 keeps the first version."
    number("poll_interval", 0.25, polling, lower_bound=0, upper_bound=86_400)
    spare = "Room on the devices for added items. An index with more pending is placed anew."
    integer("spare", limits.spare, spare, lower_bound=0, upper_bound=MAX_ADDED)
    headroom = "By what fraction a rebuilt index may be larger, and need nothing compiled."
    number("headroom", limits.headroom, headroom, lower_bound=0)
    flags.DEFINE_bool("verify_index", True, "Reads each new file of the index before serving it.", values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Job:
    """All that can be read and checked before JAX starts."""

    retriever_flags: RetrieverFlags
    limits: ServingLimits
    settings: "Settings"

    @property
    def config(self) -> Config:
        return self.retriever_flags.config

    @classmethod
    def read(cls, values: flags.FlagValues) -> "_Job":
        for module in ("fastapi", "uvicorn", "prometheus_client"):
            optional(module, "serve")
        from static_dist.launch.server import Settings

        settings = Settings(
            host=values.host,
            port=values.port,
            token=_read_token(values.token_file),
            max_body_bytes=parse_size("--max_body_bytes", values.max_body_bytes),
            body_seconds=values.body_timeout,
            max_queue=values.max_queue,
            stop_seconds=values.stop_timeout,
            index_folder=values.index,
            poll_seconds=values.poll_interval,
            verify_index=values.verify_index,
        )
        retriever_flags = RetrieverFlags.read(values)
        if values.index is None and (stray := list(_flags.given(values, *_FOR_AN_INDEX))):
            raise flags.Error(f"--{stray[0]} applies to --index only")
        limits = ServingLimits(**_flags.given(values, *_LIMITS))
        return cls(retriever_flags=retriever_flags, limits=limits, settings=settings)


def run(values: flags.FlagValues) -> None:
    _cache.enable(values)
    _start.start(
        "serve",
        values,
        read=_Job.read,
        work=_serve,
        shared_files=("token_file",) if values.token_file else (),
        stop_seconds=values.stop_timeout + _EXIT_SECONDS,
    )


def _serve(job: _Job) -> None:
    from static_dist.launch.server import serve

    def load() -> ServingRetriever:
        retriever = job.retriever_flags.make(functools.partial(ServingRetriever, limits=job.limits))
        if jax.process_count() > 1:
            shared = {"limits": repr(job.limits)}
            _cluster.check_agreement(job.retriever_flags.identity(retriever) | shared)
        return retriever

    serve(job.settings, load, job.retriever_flags.source.digest)


def _read_token(file: str | None) -> bytes | None:
    """No flag takes the token itself, since every user of a host can see a command line."""
    if file is not None:
        source = f"--token_file={file}"
        token = Path(file).read_bytes().removeprefix(codecs.BOM_UTF8).strip()
    elif TOKEN_VARIABLE in os.environ:
        source = TOKEN_VARIABLE
        token = os.fsencode(os.environ[TOKEN_VARIABLE]).strip()
    else:
        return None
    if not re.fullmatch(rb"[!-~]+", token):
        raise ValueError(f"{source} must hold one token: one or more ASCII characters, with no space")
    return token
