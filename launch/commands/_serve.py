"""Answer requests over HTTP, from an index and a model that may change meanwhile."""

import codecs
import os
import re
from pathlib import Path

import jax
from absl import flags

from static_dist._base import optional, parse_size
from static_dist._index import MAX_ADDED
from static_dist.launch.cluster import _cluster, _start
from static_dist.launch.commands.flags import _engine, _flags
from static_dist.retrieval import ServedEngine, ServingLimits

TOKEN_VARIABLE = "STATIC_DIST_TOKEN"
_LIMITS = ("max_prompt_tokens", "max_exclude", "spare", "headroom")
_FOR_AN_INDEX = ("max_exclude", "spare", "headroom", "poll_interval", "verify_index")
_EXIT_SECONDS = 5  # for the workers, after the last answer


def define_flags(values: flags.FlagValues) -> None:
    _engine.define_flags(values)
    values["batch_size"].help = "The most requests in a batch, rounded up as in decode; by default 16."
    main = _flags.Topic(values)
    main.string("host", "The address to listen on; 0.0.0.0 for all of this host's.", _cluster.LOOPBACK)
    main.integer("port", "0 takes a free one, which is printed.", 8000, lower_bound=0, upper_bound=2**16 - 1)
    token = (
        f"A file with a token that clients must send as 'Authorization: Bearer'. By default {TOKEN_VARIABLE}."
    )
    main.string("token_file", token)
    main.switch(
        "compile_only", "Fills the compilation cache for these flags, and exits: for building an image."
    )

    defaults = ServingLimits()
    limits = _flags.Topic(values, "Limits")
    longest = "The longest prompt, unless the model's context is shorter."
    limits.integer("max_prompt_tokens", longest, defaults.max_prompt_tokens, lower_bound=1)
    limits.integer(
        "max_exclude", "The most items that a request may exclude.", defaults.max_exclude, lower_bound=1
    )
    limits.string("max_body_bytes", "The largest body of a request.", "4MB")
    limits.number("body_timeout", "Seconds in which a request's body must arrive.", 10, lower_bound=0.1)
    limits.integer(
        "max_queue", "The most requests held at once. Further ones get status 503.", 128, lower_bound=1
    )
    limits.integer(
        "stop_timeout", "Seconds to finish the accepted requests after SIGTERM.", 25, lower_bound=1
    )

    changes = _flags.Topic(values, "Changes of the index")
    polling = "Seconds between looks at the index's folder; with 0, only SIGHUP changes the index."
    changes.number("poll_interval", polling, 0.25, lower_bound=0, upper_bound=86_400)
    spare = "Room on the devices for added items. An index with more pending is placed anew."
    changes.integer("spare", spare, defaults.spare, lower_bound=0, upper_bound=MAX_ADDED)
    headroom = "By what fraction a rebuilt index may be larger, and need nothing compiled."
    changes.number("headroom", headroom, defaults.headroom, lower_bound=0)
    changes.switch("verify_index", "Reads each new file of the index before serving it.", True)


def run(values: flags.FlagValues) -> None:
    shared_files = ("token_file",) if values.token_file else ()
    _start.start(
        "serve", values, _read, shared_files=shared_files, stop_seconds=values.stop_timeout + _EXIT_SECONDS
    )


def _read(values: flags.FlagValues) -> _start.Job:
    for module in ("fastapi", "uvicorn", "prometheus_client"):
        optional(module, "serve")
    from static_dist.launch.server import ModelFiles, ServerSettings, compile_all, serve

    files = ModelFiles(
        checkpoint=values.checkpoint, tokenizer=values.tokenizer, takes_pickles=values.backend == "torch"
    )
    settings = ServerSettings(
        host=values.host,
        port=values.port,
        token=_read_token(values.token_file),
        max_body_bytes=parse_size("--max_body_bytes", values.max_body_bytes),
        body_seconds=values.body_timeout,
        max_queue=values.max_queue,
        stop_seconds=values.stop_timeout,
        index_folder=values.index,
        model_files=None if values.checkpoint is None else files,
        poll_seconds=values.poll_interval,
        verify_index=values.verify_index,
    )
    given = _engine.EngineFlags.read(values)
    if values.index is None and (stray := list(_flags.given(values, *_FOR_AN_INDEX))):
        raise flags.Error(f"--{stray[0]} applies to --index only")
    has_cache = (
        jax.config.values["jax_enable_compilation_cache"] and jax.config.values["jax_compilation_cache_dir"]
    )
    if values.compile_only and not has_cache:
        raise flags.Error("--compile_only needs a folder to fill; give --compilation_cache=FOLDER")
    limits = ServingLimits(**_flags.given(values, *_LIMITS))

    def load() -> ServedEngine:
        engine = given.load(limits)
        if jax.process_count() > 1:
            _cluster.check_agreement(given.identity(engine) | {"limits": repr(limits)})
        return ServedEngine(engine)

    if values.compile_only:
        return _start.Job(given.config, lambda: compile_all(load))
    return _start.Job(given.config, lambda: serve(settings, load, given.digest))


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
