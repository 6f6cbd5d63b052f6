"""Starts the real server on loopback, and makes the catalog and the requests that its tests share."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import static_dist as sd
from static_dist.launch import _cli
from tests import support

LIMIT = 240  # seconds, for anything that must happen; a busy test machine is slow
VOCAB = 40
ITEMS = 400
MODEL = ["--model=tests.server.models:toy", "--beam_size=6", "--max_beam_size=12", "--nodetect_cluster"]


def make_index(count=ITEMS, seed=0, end_token=None, shift=0, vocab_size=VOCAB):
    """Its IDs are short, since every level adds to the time that a server takes to compile.

    The seed fixes the fields and a few of the IDs. If `shift` differs, all do, and a server refuses the change.
    """
    rng = np.random.default_rng(seed)
    ids = (np.random.default_rng(99).integers(0, VOCAB, (count, 2)) + shift) % VOCAB
    ids[::20] = rng.integers(0, VOCAB, ids[::20].shape)
    return sd.build_index(
        ids,
        vocab_size if end_token is None else end_token + 1,
        end_token=end_token,
        dense_levels=1,
        item_ids=[f"i{number}" for number in range(count)],
        subsets={"even": np.arange(count) % 2 == 0},
        fields={"price": rng.integers(1, 100, count), "brand": rng.choice(["a", "b", "c"], count).tolist()},
    )


def add_item(folder, name, one_id, price=1):
    """As `static-dist update` does. Returns the new version's name."""
    sd.update_index(folder, add=[one_id], item_ids=[name], fields={"price": [price], "brand": ["a"]})
    return version_of(folder)


def version_of(folder):
    return sd.load_index(folder).summary().digest[:16]


def mixed_requests(count, seed=0):
    """Every key that an index and a model without a tokenizer take, in random combinations."""
    rng = np.random.default_rng(seed)

    def items(most):
        return [f"i{number}" for number in rng.choice(ITEMS, rng.integers(1, most), replace=False)]

    requests = []
    for number in range(count):
        prompt = {"history": items(4)} if number % 3 else {"prompt": rng.integers(0, 99, 5).tolist()}
        options = [
            {"subset": "even"},
            {"exclude": items(200)},
            {"allow": items(300)},
            {"prefix": [int(rng.integers(VOCAB))]},
            {"where": "price < $most", "values": {"most": int(rng.integers(20, 90))}},
            {"boost": "0.05 * price"},
            {"k": 3},
            {"max_per": {"brand": 1}},
            {"fields": ["price"]},
            {"candidates": [*items(9), "nobody"]},
        ]
        request = {"id": number} | prompt
        for option in options:
            request |= option if rng.random() < 0.2 else {}
        requests.append(request)
    return requests


def decode(index_folder, requests, scratch, *flags):
    """The answers of `static-dist decode`, on one device."""
    scratch.mkdir(exist_ok=True)
    (scratch / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    files = [f"--index={index_folder}", f"--requests={scratch}/in.jsonl", f"--output={scratch}/out.jsonl"]
    assert _cli.run(["decode", *files, *MODEL, "--batch_size=8", *flags]) == 0
    return support.read_answers(scratch / "out.jsonl")


def assert_same(answer, expected):
    """But for the versions, and the scores' last digits."""

    def rounded(value):
        if isinstance(value, dict):
            return {key: rounded(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return [rounded(entry) for entry in value]
        return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value

    without_versions = {key: value for key, value in answer.items() if not key.endswith("version")}
    assert without_versions == rounded(expected), f"{answer} is not {expected}"


def until(condition):
    deadline = time.monotonic() + LIMIT
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return outcome


class Server(contextlib.ExitStack):
    """`static-dist serve` on `folder/index`, in a process group of its own."""

    def __init__(self, folder, *flags, model=MODEL, token=None, name="log"):
        super().__init__()
        self.index = folder / "index"
        self.gates = folder / f"{name}-gates"
        self.gates.mkdir()
        self.log_file = folder / name
        environment = {key: value for key, value in os.environ.items() if key != "STATIC_DIST_TOKEN"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "static_dist.launch", "serve", "--port=0", *model, *flags],
            cwd=support.ROOT,
            env=environment | {"GATES": str(self.gates)} | ({"STATIC_DIST_TOKEN": token} if token else {}),
            stdout=subprocess.PIPE,
            stderr=self.enter_context(self.log_file.open("w")),
            text=True,
            start_new_session=True,
        )
        self.threads = self.enter_context(ThreadPoolExecutor(32))
        self.callback(self._kill)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    @classmethod
    def of_index(cls, folder, *flags, **options):
        """With few shapes, since each is compiled."""
        if not (folder / "index").exists():
            make_index().save(folder / "index")
        small = ["--max_prompt_tokens=16", "--poll_interval=0.05"]
        return cls(folder, f"--index={folder}/index", *small, *flags, **options)

    def listening(self):
        self.url = self._printed("Listening on ")
        self.client = httpx.Client(base_url=self.url, headers=self._headers, timeout=LIMIT, trust_env=False)
        self.callback(self.client.close)
        return self

    def ready(self):
        if not hasattr(self, "url"):
            self.listening()
        self._printed("Ready on ")
        return self

    def warm(self):
        """Ready, and with nothing left to compile."""
        self.ready()
        until(lambda: not self.metric("programs_pending"))
        return self

    def post(self, request):
        return self.client.post("/v1/retrieve", json=request)

    def answer(self, request):
        response = self.post(request)
        assert response.status_code == 200, response.text
        return response.json()

    def later(self, request):
        return self.threads.submit(self.post, request)

    def metric(self, name, **labels):
        for family in text_string_to_metric_families(self.client.get("/metrics").text):
            for sample in family.samples:
                if sample.name == f"static_dist_{name}" and sample.labels == labels:
                    return sample.value
        return 0

    def wait_for_version(self, version):
        until(lambda: self.metric("index_info", version=version))

    @contextlib.contextmanager
    def gate(self, name):
        """Closes a gate of `models`. Gives a function that waits until something stands at it."""
        (self.gates / name).touch()
        try:
            yield lambda: until((self.gates / f"{name}.reached").exists)
        finally:
            (self.gates / name).unlink()
            (self.gates / f"{name}.reached").unlink(missing_ok=True)

    @contextlib.contextmanager
    def busy(self):
        """Keeps the devices at one batch. Gives that request's response to come."""
        with self.gate("hold") as reached:
            held = self.later({"id": "hold", "prompt": [1]})
            reached()
            yield held

    def send_head(self, *headers):
        """A connection on which a request has begun."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=LIMIT)
        lines = ["POST /v1/retrieve HTTP/1.1", "Host: localhost", *headers]
        lines += [f"{name}: {value}" for name, value in self._headers.items()]
        connection.sendall("\r\n".join([*lines, "", ""]).encode())
        return connection

    def is_closed(self):
        try:
            self.client.get("/healthz")
        except httpx.TransportError:
            return True
        return False

    def log(self):
        return self.log_file.read_text()

    def ending(self):
        """The exit status, once no process of the job is left."""
        self.process.communicate(timeout=LIMIT)
        with pytest.raises(ProcessLookupError):
            os.killpg(self.process.pid, 0)
        return self.process.returncode

    def _printed(self, start):
        for line in self.process.stdout:
            if line.startswith(start):
                return line.removeprefix(start).strip()
        pytest.fail(f"the server ended:\n{self.log()}")

    def _kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.communicate()
