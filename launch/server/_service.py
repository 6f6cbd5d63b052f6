"""Starts the parts of a server, knows whether it is ready, and stops them."""

import contextlib
import dataclasses
import gc
import ipaddress
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

import jax
import uvicorn

from static_dist.launch.cluster import _cluster, _hangup
from static_dist.launch.server._body import BodyReader
from static_dist.launch.server._compiler import Compiler
from static_dist.launch.server._follower import Follower
from static_dist.launch.server._intake import Intake
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._model_files import ModelFiles, ModelVersion, short_digest
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import Refusal, log
from static_dist.launch.server._routes import make_app
from static_dist.launch.server._scheduler import Scheduler
from static_dist.launch.server._versions import IndexFolder, Version, Versions, Watcher, report_version
from static_dist.retrieval import ServedEngine

_ROLL_CALL_SECONDS = 0.5
_SILENCE_SECONDS = 5  # after which a process counts as lost. JAX ends the job somewhat later
_KEEP_ALIVE_SECONDS = 75  # above the 60 s for which load balancers commonly keep an idle connection
_LAST_REPLIES_SECONDS = 1
# The thread that feeds the devices gives up Python's lock many times a batch, and by default waits 5 ms for it.
_SWITCH_SECONDS = 0.0005

Load = Callable[[], ServedEngine]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str
    port: int
    token: bytes | None = dataclasses.field(repr=False)
    max_body_bytes: int
    body_seconds: float
    max_queue: int
    stop_seconds: float
    index_folder: str | None  # None under a grammar, which never changes
    model_files: ModelFiles | None  # None for a model of the user's own
    poll_seconds: float  # with 0, only SIGHUP changes the index
    verify_index: bool


def serve(settings: ServerSettings, load: Load, digest: str) -> None:
    """Serves until SIGTERM or Ctrl-C. Every process of a job calls it, on its main thread.

    Args:
      settings: from the flags.
      load: makes the engine, which may take minutes.
      digest: of the index or the grammar that it will have.
    """
    folder = None
    if settings.index_folder is not None:
        folder = IndexFolder(settings.index_folder, verify=settings.verify_index)
    if jax.process_index() == 0:
        _Service(settings, folder).run(load, digest)
    else:
        files = settings.model_files
        follower = Follower(_start_up(_load_and_name(load, files)[0], folder), folder, files)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # process 0 says when the last request is answered
        follower.run()


def compile_all(load: Load) -> str | None:
    """Fills the compilation cache with every program of a server. Every process of a job calls it."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    serving = _start_up(load(), None)
    for program in serving.cold_programs():
        serving.compile(program)
    _cluster.first_problem(None)  # none leaves before the last is done
    folder = jax.config.values["jax_compilation_cache_dir"]
    return None if jax.process_index() else f"The server's programs are in {folder}."


def _load_and_name(load: Load, files: ModelFiles | None) -> tuple[ServedEngine, ModelVersion]:
    """Every process calls it, since reading the weights of a user's own model takes them all."""
    if files is None:
        serving = load()
        return serving, ModelVersion(name=short_digest(repr(serving.engine.model.identity())))
    stamps = files.stamps()
    serving = load()
    try:
        model = dataclasses.replace(files.version(), stamps=stamps)
        model.check_unchanged()
    except (ValueError, OSError):  # it was replaced meanwhile, so it is loaded again once the server is ready
        _hangup.requested.set()
        model = ModelVersion(name="unknown", files=files)
    return serving, model


def _start_up(serving: ServedEngine, folder: IndexFolder | None) -> ServedEngine:
    if folder is not None and serving.engine.index is not None:
        folder.verify(serving.engine.index)
    for batch in serving.warm_up_batches():
        serving.dispatch(batch).wait()
    _cluster.first_problem(None)  # which each batch calls, and which must be compiled too
    # Otherwise each full garbage collection would walk all that tracing has left behind, and stall a batch.
    gc.collect()
    gc.freeze()
    return serving


class _Service:
    """Process 0. Its main thread runs the batches, and another takes HTTP."""

    def __init__(self, settings: ServerSettings, folder: IndexFolder | None):
        self._settings = settings
        self._folder = folder
        self._metrics = Metrics()
        self._peers = Peers()
        self._scheduler = Scheduler(self._peers, self._metrics)
        self._intake: Intake | None = None
        self._roll_call_since: float | None = None  # while replies to one are missing
        self._stopped = threading.Event()
        bodies = BodyReader(settings.max_body_bytes, settings.body_seconds)
        limits = {"max_body_bytes": settings.max_body_bytes, "max_queue": settings.max_queue}
        config = uvicorn.Config(
            make_app(self._ready_intake, bodies, self._metrics, settings.token, limits),
            http="h11",  # which bounds the size of a request's headers
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=round(settings.stop_seconds),
        )
        self._http = uvicorn.Server(config)
        self._metrics.ready.set_function(lambda: self._why_not_ready() is None)

    def _ready_intake(self) -> Intake:
        if reason := self._why_not_ready():
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        assert self._intake is not None
        return self._intake

    def run(self, load: Load, digest: str) -> None:
        listener = _listen(self._settings.host, self._settings.port)
        http = threading.Thread(target=self._take_http, args=[listener], name="http", daemon=True)
        http.start()
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        print(f"Listening on {address}", flush=True)
        if self._settings.token is None and not ipaddress.ip_address(host).is_loopback:
            log("There is no token, so anyone who can reach this address can search the index.")
        try:
            versions = Versions(self._first_version(load, digest))
            with self._background_work(versions):
                self._become_ready(versions)
                print(f"Ready on {address}, with version {versions.current.name}", flush=True)
                self._scheduler.run()
            self._peers.tell(Kind.STOP)
        finally:
            self._http.should_exit = True
            http.join(_LAST_REPLIES_SECONDS)

    def _first_version(self, load: Load, digest: str) -> Version:
        serving, model = _load_and_name(load, self._settings.model_files)
        return Version(number=0, digest=digest, model=model, serving=_start_up(serving, self._folder))

    def _become_ready(self, versions: Versions) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        report_version(self._metrics, versions.current)
        self._metrics.report_rule_cache(
            lambda: placed.rule_cache() if (placed := versions.current.engine.placed) else None
        )
        self._metrics.report_prompt_cache(
            lambda: cache.counters() if (cache := versions.current.engine.model.prompt_cache) else None
        )
        self._metrics.count_compilations()
        # Until now there was nothing to finish, so these signals ended the process at once.
        signal.signal(signal.SIGTERM, self._stop_taking_requests)
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # as it is under a supervisor
            signal.signal(signal.SIGINT, self._stop_taking_requests)
        self._intake = Intake(
            versions=versions,
            scheduler=self._scheduler,
            peers=self._peers,
            metrics=self._metrics,
            max_queue=self._settings.max_queue,
        )

    def _stop_taking_requests(self, *_: object) -> None:
        """uvicorn then closes the port, and returns when the requests that it has are answered."""
        self._http.should_exit = True
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    def _why_not_ready(self) -> str | None:
        if self._http.should_exit or self._stopped.is_set():
            return "the server is stopping"
        if self._intake is None:
            return "the server is loading the model and compiling"
        since = self._roll_call_since
        if since is not None and time.monotonic() - since > _SILENCE_SECONDS:
            return "a process of the job does not answer"
        return None

    def _take_http(self, listener: socket.socket) -> None:
        try:
            self._http.run([listener])
        except Exception as error:
            self._scheduler.close(error)
        else:
            self._scheduler.close()

    @contextlib.contextmanager
    def _background_work(self, versions: Versions) -> Iterator[None]:
        compiler = Compiler(
            versions=versions, scheduler=self._scheduler, peers=self._peers, metrics=self._metrics
        )
        compiler.start()
        watcher = Watcher(
            folder=self._folder,
            poll_seconds=self._settings.poll_seconds,
            versions=versions,
            between_batches=self._scheduler.between_batches,
            catch_up=compiler.catch_up,
            peers=self._peers,
            metrics=self._metrics,
        )
        watcher.start()
        if self._peers.count:
            threading.Thread(target=self._call_rolls, args=[versions], name="roll call", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()
            # Python must not exit while a thread is compiling. A job's workers leave through `os._exit`.
            threads: list[Compiler | Watcher] = [compiler, watcher]
            for thread in threads:
                thread.stopping.set()
            self._scheduler.close()
            if not self._peers.count:
                for thread in threads:
                    thread.join()

    def _call_rolls(self, versions: Versions) -> None:
        try:
            while not self._stopped.wait(_ROLL_CALL_SECONDS):
                self._roll_call_since = time.monotonic()
                self._peers.roll_call(versions.in_use())
                self._roll_call_since = None
        except Exception as error:
            self._scheduler.close(error)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on --host={host} --port={port}: {error.strerror}") from None
    # asyncio turns Nagle's delay off only for a socket that names its protocol. It would add 40 ms an answer.
    return socket.socket(family, kind, protocol, listener.detach())
