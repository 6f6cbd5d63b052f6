"""SIGHUP under load, while the index is updated. FULL_SIZE=1 takes 32 clients and 5 changes, and checks memory."""

import json
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest

import static_dist as sd
from static_dist.launch import _cli
from static_dist.launch.server._model_files import ModelFiles
from static_dist.retrieval.backends import _backend
from tests import checkpoints, support
from tests.server import running
from tests.server.running import Server, until

pytestmark = pytest.mark.slow

FULL_SIZE = bool(os.environ.get("FULL_SIZE"))
CLIENTS, CHANGES = (32, 5) if FULL_SIZE else (4, 1)
INNER = 2**16 if FULL_SIZE else 40  # the first makes 75 MB of weights, which shows in the server's memory
IDS = checkpoints.catalog()[:, :2]
SEARCH = ["--beam_size=6", "--max_beam_size=6", "--batch_size=2", "--nodetect_cluster"]
JOBS = {"one process": [], "two processes": ["--config=cpu-1", "--mesh_index=2", "--local_processes=2"]}
REQUESTS = [
    {"id": 0, "text": "user bought {history} . next ?", "history": [3, 9], "exclude_history": True},
    {"id": 1, "history": [20], "where": "price < 30", "fields": ["price"]},
]


class Shop:
    """The folders that a server reads, and a copy of every version that they have held."""

    def __init__(self, folder):
        self.folder = folder
        self.models = {}
        self.prices = np.random.default_rng(0)

    def rebuild(self, seed):
        """Under another seed, the items have other IDs."""
        ids = np.random.default_rng(seed).permutation(IDS)
        spelled = ["".join(checkpoints.spell(one_id)) for one_id in ids]
        numbers = np.arange(len(ids))
        sd.build_index(spelled, item_ids=numbers, fields={"price": numbers}).save(self.folder / "index")
        return self._keep_index()

    def update(self):
        prices = dict(enumerate(self.prices.integers(0, 60, len(IDS)).tolist()))
        sd.update_index(self.folder / "index", set_fields={"price": prices})
        return self._keep_index()

    def _keep_index(self):
        version = running.version_of(self.folder / "index")
        shutil.copytree(self.folder / "index", self.folder / version, dirs_exist_ok=True)
        return version

    def retrain(self, seed, ids=IDS):
        model = checkpoints.write_with_numpy(self.folder / f"model-{seed}", ids, seed=seed, inner=INNER)
        name = ModelFiles(checkpoint=str(model), tokenizer=None, takes_pickles=False).version().name
        self.models[name] = model
        (self.folder / "link").symlink_to(model)
        (self.folder / "link").replace(self.folder / "model")
        return name

    def decode(self, version, model_version):
        requests = self.folder / "in.jsonl"
        requests.write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
        output = self.folder / f"{version}-{model_version}.jsonl"
        pair = [f"--index={self.folder / version}", f"--checkpoint={self.models[model_version]}"]
        assert _cli.run(["decode", *pair, f"--requests={requests}", f"--output={output}", *SEARCH]) == 0
        return support.read_answers(output)


def memory(server):
    """Of process 0."""
    [line] = (
        line
        for line in server.client.get("/metrics").text.splitlines()
        if line.startswith("process_resident")
    )
    return float(line.split()[1])


@pytest.mark.parametrize("job", JOBS if FULL_SIZE else ["two processes"])
def test_a_new_model_and_index_are_taken_up_together(tmp_path, monkeypatch, job):
    shop = Shop(tmp_path)
    version = shop.rebuild(0)
    model = shop.retrain(0)
    generations = {model: {version}}  # the versions of the index that have each model's IDs
    answers = []
    done = threading.Event()

    def ask(request):
        while not done.wait(0.05):
            answers.append(server.answer(request))

    def wait_for(version, model):
        until(lambda: any(client.done() for client in clients) or served(answers[-1:]) == {(version, model)})

    def served(some):
        return {(answer["version"], answer["model_version"]) for answer in some}

    def hang_up(logged):
        count = server.log().count(logged)
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.log().count(logged) > count)

    with Server.of_index(tmp_path, *JOBS[job], model=[f"--checkpoint={tmp_path}/model", *SEARCH]) as server:
        server.listening().process.send_signal(signal.SIGHUP)
        server.ready()
        until(lambda: "has not changed" in server.log())
        until(lambda: not (FULL_SIZE and server.metric("programs_pending")))
        clients = [server.threads.submit(ask, REQUESTS[number % 2]) for number in range(CLIENTS)]
        try:
            wait_for(version, model)
            level = memory(server)
            shop.retrain(100, IDS[:3])  # which lacks most codes
            hang_up("the tokenizer lacks the token")
            assert server.metric("model_stale") == 1
            for change in range(1, CHANGES + 1):
                generations[model].add(version := shop.update())
                wait_for(version, model)  # with the tokenizer that was loaded, and not the folder's
                versions = {shop.rebuild(change)}
                until(lambda: server.metric("index_stale"))
                if change == 1:
                    (tmp_path / "model").unlink()
                    (tmp_path / "model").symlink_to(shop.models[model])
                    hang_up("keep serving: ")
                    assert "send the server SIGHUP" in server.log().splitlines()[-1]

                model = shop.retrain(change)
                server.process.send_signal(signal.SIGHUP)
                versions.add(version := shop.update())
                generations[model] = versions
                wait_for(version, model)
                assert server.metric("model_stale") == server.metric("index_stale") == 0
                print(
                    f"Memory: {level / 1e6:.0f} MB at first, {memory(server) / 1e6:.0f} MB after change {change}."
                )
        finally:
            done.set()
        for client in clients:
            client.result()
        assert server.metric("compilations_total", cause="index") == 0
        assert server.metric("compilations_total", cause="request") == 0
        time.sleep(1)  # the last model's memory is returned a moment after its last request
        growth = memory(server) - level
        print(
            f"{len(answers):,} answers, from {len(served(answers))} pairs. Memory: {memory(server) / 1e6:.0f} MB."
        )

    monkeypatch.setattr(_backend, "_PROGRAMS", {})  # so that each `decode` has the programs of the last
    expected = {pair: shop.decode(*pair) for pair in served(answers)}
    for answer in answers:
        assert answer["version"] in generations[answer["model_version"]]
        running.assert_same(answer, expected[answer["version"], answer["model_version"]][answer["id"]])
    assert growth < 60e6 or not FULL_SIZE
