"""Admission and hang-ups, with a stand-in for the engine and the batches."""

import asyncio
import json
import threading
import types

import pytest

from static_dist._base import AbandonedError, Patience
from static_dist._rules._evaluator import RuleCache
from static_dist.launch.server import _intake
from static_dist.launch.server._metrics import Metrics
from static_dist.launch.server._peers import Peers
from static_dist.launch.server._reporting import Refusal
from tests.server.running import LIMIT, until

QUEUE = 128


class Desk:
    """An intake that answers a request with its `where`. One that begins with "slow" runs until it is let go."""

    def __init__(self):
        self.begun = []
        self.interrupted = []
        self.let_go = threading.Event()
        version = types.SimpleNamespace(engine=self)
        self.intake = _intake.Intake(
            versions=types.SimpleNamespace(current=version),
            scheduler=self,
            peers=Peers(),
            metrics=Metrics(),
            max_queue=QUEUE,
        )

    def check(self, fields, number):
        where = fields.get("where", "")
        self.begun.append(where)
        while where.startswith("slow") and not self.let_go.wait(0.005):
            if Patience.current().abandoned.is_set():
                self.interrupted.append(where)
                raise AbandonedError
        return where

    def submit(self, queued):
        for each in queued:
            each.answer.set_result(each.ready)

    def ask(self, **fields):
        async def answer():
            return (await self.intake.answer(json.dumps(fields).encode())).answer

        return asyncio.ensure_future(answer())


def play(scene):
    desk = Desk()
    try:
        asyncio.run(asyncio.wait_for(scene(desk), LIMIT))
    finally:
        desk.let_go.set()


@pytest.mark.parametrize("padding", ["", " " * 10_000], ids=["small", "large"])
def test_a_burst_of_new_filters_that_fits_the_queue_is_answered(padding):
    async def scene(desk):
        caps = [f"price < {cap}" for cap in range(QUEUE)]
        assert await asyncio.gather(*(desk.ask(where=cap, text=padding) for cap in caps)) == caps

    play(scene)


def test_a_flood_of_slow_filters_is_shed_and_crowds_out_no_quick_request(monkeypatch):
    monkeypatch.setattr(_intake, "_STANDBY_SECONDS", 0.2)

    async def scene(desk):
        flood = [desk.ask(where=f"slow {number}") for number in range(3 * QUEUE)]
        assert await asyncio.gather(*(desk.ask() for _ in range(QUEUE // 2))) == [""] * (QUEUE // 2)
        shed = await asyncio.gather(*flood[QUEUE // 4 :], return_exceptions=True)
        assert all(isinstance(refusal, Refusal) and refusal.status == 503 for refusal in shed)
        desk.let_go.set()
        assert len(set(await asyncio.gather(*flood[: QUEUE // 4]))) == QUEUE // 4

    play(scene)


def test_the_work_of_clients_that_hang_up_is_dropped():
    async def scene(desk):
        gone = [desk.ask(where=f"slow {number}") for number in range(10)]
        await asyncio.to_thread(until, lambda: len(desk.begun) == 2)
        for answer in reversed(gone):
            answer.cancel()
        assert await desk.ask(where="next") == "next"
        await asyncio.to_thread(until, lambda: len(desk.interrupted) == 2)
        assert sorted(desk.begun) == ["next", "slow 0", "slow 1"]

    play(scene)


def test_a_filter_goes_on_while_any_client_waits_for_it():
    async def scene(desk):
        first, second = desk.ask(where="slow"), desk.ask(where="slow")
        await asyncio.to_thread(until, lambda: desk.begun)
        first.cancel()
        await asyncio.sleep(0.05)
        desk.let_go.set()
        assert await second == "slow" and not desk.interrupted

    play(scene)


def test_a_rule_that_one_request_gives_up_is_evaluated_for_another_that_waited():
    cache = RuleCache(10**6)
    entry = types.SimpleNamespace(nbytes=1)
    found = []
    other = threading.Thread(target=lambda: found.append(cache.get("rule", lambda: entry)))

    def give_up():
        other.start()
        until(lambda: cache.counters().hits)
        raise AbandonedError

    with pytest.raises(AbandonedError):
        cache.get("rule", give_up)
    other.join()
    assert found == [entry]
