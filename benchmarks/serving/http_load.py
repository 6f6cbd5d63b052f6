"""A server to measure, and a load generator light enough to share its cores: one thread, on raw sockets."""

import contextlib
import dataclasses
import itertools
import json
import os
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)")


@dataclasses.dataclass(slots=True)
class Exchange:
    request: int  # its place in the list of requests
    sent: float
    received: float = 0
    status: int = 0
    body: bytes = b""

    @property
    def ms(self) -> float:
        return 1000 * (self.received - self.sent)


@contextlib.contextmanager
def server(*flags: str, warm: bool = True) -> Iterator[int]:
    """Runs `static-dist serve` on loopback, and gives its port once it is ready and, if `warm`, has compiled all."""
    command = [sys.executable, "-m", "static_dist.launch", "serve", "--port=0", "--nodetect_cluster", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "STATIC_DIST_TOKEN"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert process.stdout is not None
            ready = next((line for line in process.stdout if line.startswith("Ready on ")), None)
            if ready is None:
                raise RuntimeError("the server did not start")
            port = int(re.findall(r":(\d+),", ready)[0])
            while warm and metrics(port)["programs_pending"]:
                time.sleep(0.5)
            yield port
        finally:
            process.terminate()


def metrics(port: int) -> dict[str, float]:
    """By name and the labels' values, such as "compilations_total request"."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        _, _, text = connection.makefile().read().partition("\n\n")
    return {
        " ".join([sample.name.removeprefix("static_dist_"), *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


class Load(contextlib.ExitStack):
    """Sends the requests round and round, over connections that are kept alive."""

    def __init__(self, port: int, requests: Sequence[dict[str, Any]]):
        super().__init__()
        self.done: list[Exchange] = []
        self._port = port
        head = b"POST /v1/retrieve HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        bodies = [json.dumps(request).encode() for request in requests]
        self._messages = itertools.cycle(enumerate(head % len(body) + body for body in bodies))
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._idle: list[socket.socket] = []
        self._open: dict[socket.socket, Exchange] = {}

    def closed_loop(self, clients: int, go_on: Callable[[int], bool]) -> list[Exchange]:
        """Each client sends again when it has its answer, while `go_on(requests sent)`."""
        self.done = []
        sent = 0
        while go_on(sent) or self._open:
            while len(self._open) < clients and go_on(sent):
                self._send()
                sent += 1
            self._receive(timeout=1)
        return self.done

    def open_loop(self, rate: float, seconds: float) -> list[Exchange]:
        """Sends so many requests a second, whether or not they are answered."""
        self.done = []
        start = time.perf_counter()
        for number in range(int(rate * seconds)):
            self._receive(timeout=0)
            while (wait := start + number / rate - time.perf_counter()) > 0:
                self._receive(timeout=wait)
            self._send()
        while self._open:
            self._receive(timeout=1)
        return self.done

    def _send(self) -> None:
        if self._idle:
            connection = self._idle.pop()
        else:
            connection = self.enter_context(socket.create_connection(("127.0.0.1", self._port)))
            self._selector.register(connection, selectors.EVENT_READ)
        place, message = next(self._messages)
        self._open[connection] = Exchange(request=place, sent=time.perf_counter())
        connection.sendall(message)

    def _receive(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            connection = key.fileobj
            assert isinstance(connection, socket.socket)
            data = connection.recv(2**16)
            if connection not in self._open:  # the server closes a connection that has long been idle
                self._selector.unregister(connection)
                self._idle.remove(connection)
                continue
            if not data:
                raise RuntimeError("the server dropped a request")
            exchange = self._open[connection]
            exchange.body += data
            head, has_head, body = exchange.body.partition(b"\r\n\r\n")
            if has_head and len(body) == int(_CONTENT_LENGTH.findall(head)[0]):
                exchange.received = time.perf_counter()
                exchange.status = int(head.split()[1])
                exchange.body = body
                self.done.append(self._open.pop(connection))
                self._idle.append(connection)


def for_a_while(load: Load, clients: int, seconds: float, *, least: int) -> list[Exchange]:
    end = time.perf_counter() + seconds
    return load.closed_loop(clients, lambda sent: sent < least or time.perf_counter() < end)


def requests_per_second(exchanges: Sequence[Exchange]) -> float:
    return len(exchanges) / (max(each.received for each in exchanges) - min(each.sent for each in exchanges))


def latencies(exchanges: Sequence[Exchange]) -> dict[str, float]:
    median, high = np.percentile([exchange.ms for exchange in exchanges], [50, 99]).tolist()
    return {"p50 ms": median, "p99 ms": high}
