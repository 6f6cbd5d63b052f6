"""Compiles, while the server answers, the programs that it could start without."""

import functools
import gc
import threading
from concurrent.futures import CancelledError

from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Kind, Peers
from static_dist.launch.server._reporting import log, log_failure
from static_dist.launch.server._scheduler import Scheduler
from static_dist.launch.server._versions import Version, Versions
from static_dist.retrieval import ServedEngine

_IDLE_SECONDS = 0.25


class Compiler(threading.Thread):
    """Process 0's. A program that a request waits for comes first, and none is used until every process has it."""

    def __init__(self, *, versions: Versions, scheduler: Scheduler, peers: Peers, metrics: Metrics):
        super().__init__(name="compile", daemon=True)
        self.stopping = threading.Event()
        self._versions = versions
        self._scheduler = scheduler
        self._peers = peers
        self._metrics = metrics
        self._failed: set[tuple[int, int]] = set()  # versions and programs, which only a request tries again
        metrics.programs_pending.set_function(lambda: len(self._pending(versions.current)))

    def run(self) -> None:
        try:
            while not self.stopping.is_set():
                if not self._compile_next():
                    self.stopping.wait(_IDLE_SECONDS)
        except CancelledError:  # the scheduler has stopped
            return

    def catch_up(self, version: Version, served: ServedEngine) -> int:
        """Gives a version that is not served yet the programs that `served` has. Returns how many it lacked."""
        lacking = version.serving.cold_programs(warm_in=served)
        for program in lacking:
            if self.stopping.is_set():
                raise CancelledError
            self._compile(version, program, "index")
        return len(lacking)

    def _pending(self, version: Version) -> list[int]:
        return [
            each for each in version.serving.cold_programs() if (version.number, each) not in self._failed
        ]

    def _compile_next(self) -> bool:
        version, program = self._scheduler.awaited_program() or (self._versions.current, None)
        if program is None and (program := next(iter(self._pending(version)), None)) is None:
            return False
        try:
            self._compile(version, program, "start")
        except CancelledError:
            raise
        except Exception as error:
            log_failure("Compiling a program", error)
            self._failed.add((version.number, program))
            self._scheduler.refuse_awaiting(version, program)
        self._scheduler.wake()
        if version.number == 0 and not self._pending(version):
            gc.freeze()  # as at the start, and with no collection first, which would stall a batch
        return True

    def _compile(self, version: Version, program: int, cause: str) -> None:
        serving = version.serving
        compiling = self._peers.tell(Kind.COMPILE, version.number, str(program).encode())
        work = functools.partial(self._compile_here, serving, program, cause)
        try:
            if serving.compiles_by_running:
                self._scheduler.between_batches(work)
            else:
                work()
        finally:
            problem = self._peers.problem(compiling)
        if problem:
            log("Process {} could not compile a program: {}".format(*problem))
            raise RuntimeError(problem)
        serving.start_using(program)

    def _compile_here(self, serving: ServedEngine, program: int, cause: str) -> None:
        with self._metrics.compiling_for(cause):
            serving.compile(program)
