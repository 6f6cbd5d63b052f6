"""Servers on a mesh, of one process and of two: the answers of `decode`, and an index that changes."""

import contextlib
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import static_dist as sd
from static_dist.launch.cluster import _cluster
from tests import reference
from tests.launch.models import toy_logits
from tests.server import running
from tests.server.running import Server, until
from tests.support import fields_of

pytestmark = pytest.mark.slow

PROMPT = [5, 6]
JOBS = {
    "two processes": ["--config=cpu-8", "--mesh_index=2", "--local_processes=2", "--batch_size=2"],
    "one process": ["--config=cpu-2x4", "--batch_size=8"],
}


@pytest.fixture(scope="module", params=JOBS)
def server(request, tmp_path_factory):
    with Server.of_index(tmp_path_factory.mktemp("live"), *JOBS[request.param], "--spare=8") as server:
        yield server.warm()


def best_cheap_items(index):
    """By a plain beam search, over the items that cost less than 60."""
    names = [f"{kind}{number}" for kind in "in" for number in range(3000 if kind == "i" else 20)]
    prices = [fields["price"] for fields in fields_of(index, names, ["price"])]
    cheap = [name for name, price in zip(names, prices, strict=True) if price is not None and price < 60]
    ids = np.array([ids[0] for ids in index.ids_of_batch(cheap)])
    found = reference.beam_search(ids, toy_logits(running.VOCAB, PROMPT), [6] * index.length)
    return [(list(one_id), sorted(set(index.items(one_id)) & set(cheap))) for one_id, _ in found]


@contextlib.contextmanager
def under_load(server):
    """Gives a function to call after each change. In the end, every answer must be right for its version."""
    expected = {}
    answers = []
    done = threading.Event()

    def ask():
        while not done.wait(0.1):
            answers.append(server.answer({"prompt": PROMPT, "where": "price < 60"}))

    def changed(*, wait=True):
        version = running.version_of(server.index)
        expected[version] = best_cheap_items(sd.load_index(server.index))
        if wait:
            until(lambda: any(client.done() for client in clients) or versions()[-1:] == [version])
        return version

    def versions():
        return [answer["version"] for answer in answers]

    clients = [server.threads.submit(ask) for _ in range(2)]
    try:
        changed()
        yield changed
    finally:
        done.set()
    for client in clients:
        client.result()
    for answer in answers:
        found = [(result["tokens"], sorted(result["items"])) for result in answer["results"]]
        assert found == expected[answer["version"]]
    assert server.metric("compilations_total", cause="request") == 0


def best_item(server):
    return server.answer({"prompt": PROMPT, "where": "price < 60"})["results"][0]


def test_the_answers_of_decode_in_any_interleaving(server, decoded):
    cases = list(zip(*decoded, strict=True))
    for seed in range(2):
        random.Random(seed).shuffle(cases)
        responses = [server.later(request) for request, _ in cases]
        refused = server.later({"prompt": PROMPT, "where": "cost < 3"})
        for response, (_, expected) in zip(responses, cases, strict=True):
            running.assert_same(response.result().json(), expected)
        assert refused.result().status_code == 422
    assert server.metric("batch_size_sum") > server.metric("batch_size_count")
    assert server.metric("compilations_total", cause="request") == 0


def test_a_request_that_fails_in_one_process_is_refused_and_its_batch_mates_go_on(server):
    if "--local_processes=2" not in server.process.args:
        pytest.skip("needs a second process")
    plain = {"prompt": PROMPT}
    expected = server.answer(plain)
    refusal = {"detail": "where ran for too long (in process 1)"}
    with server.busy():
        assert server.post(plain | {"id": "lagging", "where": "price < 13"}).json() == refusal
        responses = []
        for request in (plain | {"id": "lagging"}, plain, plain, plain | {"id": "broken"}):
            responses.append(server.later(request))
            until(lambda: server.metric("queue_depth") == len(responses))
    assert [response.result().status_code for response in responses] == [422, 200, 200, 500]
    running.assert_same(
        responses[1].result().json(),
        {key: expected[key] for key in expected.keys() - {"version", "model_version"}},
    )
    assert responses[0].result().json() == refusal and "failed with MemoryError" in server.log()


def test_updates_and_rebuilds_that_fit_compile_no_search(server):
    with under_load(server) as changed:
        best = best_item(server)
        sd.update_index(server.index, remove=best["items"])
        changed()
        running.add_item(server.index, "n0", best["tokens"])
        changed()
        assert best_item(server)["items"] == ["n0"]
        sd.update_index(server.index, set_fields={"price": {"n0": 99}})
        changed()
        for number in range(1, 5):  # faster than they are taken up
            running.add_item(server.index, f"n{number}", [best["tokens"][0], number])
            changed(wait=number == 4)
        sd.compact_index(server.index)
        changed()
        shutil.rmtree(server.index)
        until(lambda: server.metric("index_stale"))
        running.make_index(seed=1).save(server.index)
        changed()
    assert server.metric("index_updates_total", outcome="compiled") == 0 == server.metric("index_stale")


def test_a_rebuild_with_the_same_items_lets_go_of_the_replaced_files(server):
    """Emptying a mapped file does here what deleting it from another host does on NFS: a read of it is a SIGBUS."""
    request = {"history": ["i7"], "fields": ["brand"]}
    running.make_index(seed=4).save(server.index)
    version = running.version_of(server.index)
    server.wait_for_version(version)
    expected = server.answer(request)
    replaced = list(server.index.glob("data-*/*.bin"))
    running.make_index(seed=4).save(server.index)
    until(lambda: server.log().count(f"Serving version {version}") == 2)
    for file in replaced:
        file.write_bytes(b"")
    assert server.answer(request) == expected
    assert server.answer(request | {"where": "price < 77"})["results"]


def test_a_request_is_answered_by_the_version_that_checked_it(server):
    request = {"history": ["i7"], "where": "price < 31"}
    expected = server.answer(request | {"id": "slow"})
    with server.gate("slow") as reached:
        checking = server.later(request | {"id": "slow"})
        reached()
        sd.update_index(server.index, remove=["i7", *expected["results"][0]["items"]])
        server.wait_for_version(running.version_of(server.index))
        assert server.answer(request)["results"][0] != expected["results"][0]  # and its history still holds
    assert checking.result().json() == expected


def test_a_damaged_or_unfitting_index_is_reported_and_the_old_one_serves(server, tmp_path):
    def install(folder):
        """As a copy from another host would."""
        for data in folder.glob("data-*"):
            shutil.copytree(data, server.index / data.name, dirs_exist_ok=True)
        shutil.copyfile(folder / "manifest.json", server.index / "new")
        (server.index / "new").replace(server.index / "manifest.json")

    running.make_index(seed=2).save(tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    [file] = tmp_path.glob("damaged/data-*/item_text.bin")
    file.write_bytes(b"j" + file.read_bytes()[1:])
    with under_load(server) as changed:
        served = running.version_of(server.index)
        install(tmp_path / "damaged")
        until(lambda: "item_text.bin fails its checksum" in server.log())
        assert server.metric("index_stale") == 1 and server.client.get("/readyz").status_code == 200
        assert server.answer({"prompt": PROMPT})["version"] == served
        install(tmp_path / "whole")  # the same manifest, and its files repaired
        served = changed()

        refused = server.metric("index_updates_total", outcome="refused")
        running.make_index(end_token=running.VOCAB).save(server.index)
        until(lambda: server.metric("index_updates_total", outcome="refused") > refused)
        assert server.answer({"prompt": PROMPT})["version"] == served
        running.make_index(seed=3).save(server.index)
        changed()
    assert server.metric("index_stale") == 0


def test_an_index_that_outgrows_its_room_is_compiled_in_the_background(server):
    with under_load(server) as changed:
        served = running.version_of(server.index)
        with server.gate("compile") as reached:
            running.make_index(count=3000).save(server.index)
            changed(wait=False)
            reached()
            assert server.answer({"prompt": PROMPT})["version"] == served
            sd.update_index(server.index, remove=["i0"])  # it changes again while it is being taken up
        changed()
    assert server.metric("index_updates_total", outcome="compiled") == 1
    assert server.metric("compilations_total", cause="index") > 0


def test_sigterm_finishes_what_was_accepted(server):
    """This ends the server, so it comes last."""
    with server.busy() as held:
        accepted = [held, *(server.later({"prompt": PROMPT}) for _ in range(5))]
        until(lambda: server.metric("queue_depth") == 5)
        server.process.send_signal(signal.SIGTERM)
        until(server.is_closed)
    assert [response.result().status_code for response in accepted] == [200] * 6
    assert server.ending() == 0 and "Traceback" not in server.log()


def test_one_unspellable_item_blocks_nothing_and_new_ids_are_not_taken_up(tmp_path):
    running.make_index(vocab_size=running.VOCAB + 1).save(tmp_path / "index")
    flags = ["--model=tests.server.models:without_last_code", "--batch_size=1", "--spare=8"]
    free = {"prompt": PROMPT, "where": "price = 0"}

    def check(server):
        assert [result["items"] for result in server.answer(free)["results"]] == [["i3"]]
        assert server.metric("withheld_items") == 1 and "1 item is withheld, such as 'odd'" in server.log()

    with Server.of_index(tmp_path, *flags) as server:
        server.ready()
        running.add_item(server.index, "odd", [1, running.VOCAB], price=0)
        sd.update_index(server.index, set_fields={"price": {"i3": 0}})
        server.wait_for_version(running.version_of(server.index))
        check(server)
    with Server.of_index(tmp_path, *flags, name="again") as server:
        check(server.ready())
        running.make_index(vocab_size=running.VOCAB + 1, shift=1).save(server.index)
        until(lambda: "have other IDs than before" in server.log())
        check(server)


def test_hosts_that_see_different_files_and_a_lost_worker(tmp_path):
    """Each process is started by hand, with a folder of its own."""
    flags = ["--config=cpu-8", "--mesh_index=2", "--batch_size=2", "--spare=8", "--num_processes=2"]
    flags.append(f"--coordinator=127.0.0.1:{_cluster.free_port()}")
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in range(2):
            (folder := tmp_path / str(number)).mkdir()
            hosts.append(stack.enter_context(Server.of_index(folder, *flags, f"--process_id={number}")))
        first, second = hosts
        served = first.ready().answer({"prompt": PROMPT})["version"]
        version = running.add_item(first.index, "n0", [1, 2])
        until(lambda: f"process 1: its folder holds version {served}" in first.log())
        assert first.answer({"prompt": PROMPT})["version"] == served
        running.add_item(second.index, "n0", [1, 2])
        first.wait_for_version(version)
        assert first.answer({"prompt": PROMPT, "allow": ["n0"]})["results"][0]["tokens"] == [1, 2]

        supervisor = second.process.pid
        children = Path(f"/proc/{supervisor}/task/{supervisor}/children")
        if not children.exists():
            pytest.skip("needs /proc to find the worker")
        worker = int(children.read_text())
        os.kill(worker, signal.SIGSTOP)
        until(lambda: first.client.get("/readyz").status_code == 503)
        assert first.post({"prompt": PROMPT}).json() == {"detail": "a process of the job does not answer"}
        os.kill(worker, signal.SIGKILL)
        assert second.ending() == 1 and "worker 1 was killed by SIGKILL" in second.log()
        assert first.ending() == 1 and "another process died or failed" in first.log()
