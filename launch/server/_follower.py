"""What every process but process 0 does: it follows process 0's messages."""

import contextlib
import json
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from static_dist._base import AbandonedError, Patience, stopped_clock
from static_dist._hub import forget_files
from static_dist._index import Index, load_again
from static_dist.launch.cluster import _cluster
from static_dist.launch.server import _peers
from static_dist.launch.server._body import parse_body
from static_dist.launch.server._model_files import NAME_LENGTH, ModelFiles
from static_dist.launch.server._peers import Kind, PeerMessage
from static_dist.launch.server._reporting import Refusal
from static_dist.launch.server._versions import (
    IndexFolder,
    compile_warm_up,
    describe_failure,
    place,
    return_free_memory,
    served_index,
    with_trie_of,
)
from static_dist.retrieval import Batch, ServedEngine

_CHECKING_THREADS = 4
_OPEN_ATTEMPTS = 10  # a shared file system may show this host a new manifest a little later
_OPEN_PAUSE_SECONDS = 0.05


class Follower:
    def __init__(self, serving: ServedEngine, folder: IndexFolder | None, model_files: ModelFiles | None):
        self._versions = {0: serving}  # by version
        self._current = 0  # the newest version that process 0 has served
        self._warm_up_batches: list[Batch] = []
        self._folder = folder
        self._model_files = model_files
        self._has_old_model = False
        self._opened: Index | None = None
        self._in_order: queue.SimpleQueue[PeerMessage | Exception] = queue.SimpleQueue()
        self._checking = ThreadPoolExecutor(_CHECKING_THREADS, "check")
        self._checks: dict[bytes, Patience] = {}  # those that are queued or running, by number
        self._placing = ThreadPoolExecutor(1, "index")
        self._compiling = ThreadPoolExecutor(1, "compile")

    def run(self) -> None:
        """Does the devices' work, until process 0 says to stop."""
        threading.Thread(target=self._listen, name="listen", daemon=True).start()
        while True:
            message = self._in_order.get()
            if isinstance(message, Exception):
                raise message
            if message.kind is Kind.STOP:
                return
            self._follow(message)

    def _follow(self, message: PeerMessage) -> None:
        if message.kind is Kind.ROLL_CALL:
            in_use = json.loads(message.payload)
            for version in list(self._versions):
                if version < max(in_use) and version not in in_use:
                    del self._versions[version]
            if self._has_old_model and len(self._versions) == 1:
                self._has_old_model = False
                self._placing.submit(return_free_memory)
            return
        serving = self._versions[message.version]
        if message.kind is Kind.WARM_UP:
            serving.dispatch(self._warm_up_batches[int(message.payload)]).wait()
            return
        problem = None
        try:
            batch = serving.unpack(message.payload)
        except Exception as error:
            problem = Refusal.of_error(error).as_text()
        if _cluster.first_problem(problem) is None:
            serving.dispatch(batch).wait()

    def _listen(self) -> None:
        try:
            for message in _peers.messages():
                if message.kind is Kind.CHECK:
                    number, _, body = message.payload.partition(b" ")
                    self._checks[number] = Patience()
                    self._checking.submit(self._check, message, number, body)
                elif message.kind is Kind.ABANDON:
                    if patience := self._checks.get(message.payload):
                        patience.abandoned.set()
                elif message.kind is Kind.OPEN:
                    self._placing.submit(self._reply_after, self._open, message)
                elif message.kind is Kind.PLACE:
                    self._placing.submit(self._reply_after, self._place, message)
                elif message.kind is Kind.COMPILE:
                    self._compiling.submit(self._reply_after, self._compile, message)
                else:
                    self._in_order.put(message)
                if message.kind is Kind.ROLL_CALL:
                    _peers.reply(message)
        except Exception as error:
            self._in_order.put(error)

    def _reply_after(self, work: Callable[[PeerMessage], None], message: PeerMessage) -> None:
        """The reply is what went wrong, or None."""
        try:
            work(message)
        except Exception as error:
            _peers.reply(message, describe_failure(error))
        else:
            _peers.reply(message)

    def _compile(self, message: PeerMessage) -> None:
        serving = self._versions[message.version]
        serving.compile(int(message.payload))
        serving.start_using(int(message.payload))  # process 0 chooses each batch's programs

    def _check(self, message: PeerMessage, number: bytes, body: bytes) -> None:
        """Puts the request's rules in the cache, for when its batch comes. The reply is its refusal, or None."""
        patience = self._checks[number]
        minute, _, body = body.partition(b" ")
        problem = None
        try:
            if not patience.abandoned.is_set():
                with patience.applied(), stopped_clock(int(minute)), contextlib.suppress(AbandonedError):
                    self._versions[message.version].engine.check(parse_body(body), defers=False)
        except Exception as error:
            problem = Refusal.of_error(error).as_text()
        del self._checks[number]
        _peers.reply(message, problem)

    def _open(self, message: PeerMessage) -> None:
        """The message's version is the one that is served. Any newer one here was given up."""
        self._current = message.version
        for version in list(self._versions):
            if version > self._current:
                del self._versions[version]
        if self._folder is None:
            return
        digest, manifest, keeps_trie = json.loads(message.payload)
        served = served_index(self._versions[self._current])
        for _ in range(_OPEN_ATTEMPTS):
            index = load_again(served, self._folder.path, manifest)  # the folder may have moved on since
            if index.loaded_as.digest == digest:
                self._opened = with_trie_of(served, index) if keeps_trie else index
                return
            time.sleep(_OPEN_PAUSE_SECONDS)
        raise ValueError(f"its folder holds version {index.loaded_as.digest[:NAME_LENGTH]}")

    def _place(self, message: PeerMessage) -> None:
        model = None
        if wanted := message.payload.decode():
            assert self._model_files is not None
            forget_files()
            if (model := self._model_files.version()).name != wanted:
                raise ValueError(f"its checkpoint is model {model.name}, and that of process 0 is {wanted}")
        serving = place(self._versions[self._current], self._folder, self._opened, model)
        self._warm_up_batches = compile_warm_up(serving)
        self._versions[message.version] = serving
        self._has_old_model |= model is not None
