"""Process 0's messages to the other processes of a job, and their replies.

They pass through the key-value store of JAX's coordinator, which the job has already. Waiting there uses neither
a core nor a device, and no collective is left open to time out while the server is idle.

Every process reads every message, in the order in which they were sent. A roll call ends a round of messages:
once all have replied to it, that round is deleted.
"""

import dataclasses
import enum
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax._src import distributed

_MESSAGES = "static_dist/serve/messages"
_REPLIES = "static_dist/serve/replies"
_NO_TIMEOUT_MS = 2**31 - 1  # JAX's own heartbeat ends the job if a process is lost


class Kind(enum.StrEnum):
    # These use the devices together, so each process does them in order, on one thread.
    SEARCH = enum.auto()  # the payload is a batch, which is run only if every process finds it good
    WARM_UP = enum.auto()  # the payload is the number of a batch of the version's warm-up
    STOP = enum.auto()
    # These get a reply, and are done in the background.
    CHECK = enum.auto()  # the payload is a number, a space, and a request whose rules are slow to evaluate
    OPEN = enum.auto()  # the payload is an index's digest and manifest, and whether it keeps the served trie
    PLACE = (
        enum.auto()
    )  # the index that was opened becomes this version; the payload names a new model, if any
    COMPILE = enum.auto()  # the payload is the number of one of the version's programs
    ROLL_CALL = enum.auto()  # the payload lists the versions in use
    # This one is done at once, with no reply.
    ABANDON = enum.auto()  # the payload is the number of a check that nobody waits for


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeerMessage:
    kind: Kind
    version: int
    payload: bytes
    place: str  # its round, and its number in that round


class Peers:
    """Process 0's side. Any thread may use it. In a job of one process, it does nothing."""

    def __init__(self) -> None:
        self.count = jax.process_count() - 1
        self._lock = threading.Lock()
        self._round = 0
        self._sent = 0

    def tell(self, kind: Kind, version: int = 0, payload: bytes = b"") -> str:
        """Returns the message's place, for `replies`."""
        with self._lock:
            place = f"{self._round}/{self._sent}"
            if self.count:
                _store().key_value_set_bytes(f"{_MESSAGES}/{place}", f"{kind} {version} ".encode() + payload)
            self._sent += 1
            if kind is Kind.ROLL_CALL:
                self._round += 1
                self._sent = 0
        return place

    def replies(self, place: str) -> dict[int, Any]:
        """Waits for each other process's reply to a message."""
        replies = {}
        for process in range(1, self.count + 1):
            key = f"{_REPLIES}/{place}/{process}"
            replies[process] = json.loads(_store().blocking_key_value_get(key, _NO_TIMEOUT_MS))
            _store().key_value_delete(key)
        return replies

    def problem(self, place: str) -> tuple[int, str] | None:
        """Waits for the replies to a message, and gives the first process at which it failed, and how."""
        return next(((process, text) for process, text in self.replies(place).items() if text), None)

    def roll_call(self, versions_in_use: Sequence[int]) -> None:
        """Returns once every process has read all messages so far."""
        place = self.tell(Kind.ROLL_CALL, payload=json.dumps(versions_in_use).encode())
        self.replies(place)
        finished_round, _, _ = place.partition("/")
        _store().key_value_delete(f"{_MESSAGES}/{finished_round}/")


def messages() -> Iterator[PeerMessage]:
    """The other processes' side: what process 0 sends, up to and including `STOP`."""
    current_round = 0
    read = 0
    while True:
        place = f"{current_round}/{read}"
        data = _store().blocking_key_value_get_bytes(f"{_MESSAGES}/{place}", _NO_TIMEOUT_MS)
        kind, version, payload = data.split(b" ", 2)
        message = PeerMessage(kind=Kind(kind.decode()), version=int(version), payload=payload, place=place)
        yield message
        read += 1
        if message.kind is Kind.ROLL_CALL:
            current_round += 1
            read = 0
        elif message.kind is Kind.STOP:
            return


def reply(message: PeerMessage, value: object = None) -> None:
    _store().key_value_set(f"{_REPLIES}/{message.place}/{jax.process_index()}", json.dumps(value))


def _store() -> Any:
    """JAX has no public name for it."""
    return distributed.global_state.client
