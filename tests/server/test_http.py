"""One server, with a token and an index that never changes: limits, batching, overload and the stop."""

import json
import signal

import httpx
import pytest

import static_dist as sd
from tests import reference
from tests.launch.models import toy_logits
from tests.server import running
from tests.server.fuzzing import fuzzer
from tests.server.running import Server, until

pytestmark = pytest.mark.slow

TOKEN = "a-token-for-tests"
QUEUE = 12
PLAIN = {"prompt": [5, 6]}
SECRET = 31337  # stands for a prompt that must not be logged


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--batch_size=4", f"--max_queue={QUEUE}", "--max_body_bytes=2MB", "--body_timeout=3"]
    with Server.of_index(tmp_path_factory.mktemp("http"), *flags, token=TOKEN) as server:
        server.listening()
        paths = ("/healthz", "/readyz")
        server.while_starting = [*map(server.client.get, paths), server.post(PLAIN)]
        yield server.warm()


def test_it_is_alive_before_it_is_ready(server):
    assert [response.status_code for response in server.while_starting] == [200, 503, 503]
    assert server.url.startswith("http://127.0.0.1:")
    assert server.client.get("/readyz").status_code == 200 and server.metric("ready") == 1


def test_answers_name_their_version_and_nothing_compiles(server, decoded):
    for request, expected in zip(*decoded, strict=True):
        answer = server.answer(request)
        running.assert_same(answer, expected)
        assert answer["version"] == running.version_of(server.index)
    assert server.metric("compilations_total", cause="request") == 0
    assert server.metric("rule_cache_hits_total") > 0 and server.metric("rule_cache_misses_total") > 0
    assert server.metric("index_items") == running.ITEMS


def test_each_request_has_a_beam_of_its_own(tmp_path):
    widths = [1, 7, 20, 33, 150]
    with Server.of_index(tmp_path, "--beam_size=20", "--max_beam_size=160", "--batch_size=1") as wide:
        wide.ready()
        index = sd.load_index(wide.index)
        ids = [index.ids_of(f"i{number}")[0] for number in range(running.ITEMS)]
        for width in widths:
            results = wide.answer(PLAIN | {"beam_size": width})["results"]
            expected = reference.beam_search(ids, toy_logits(index.vocab_size, PLAIN["prompt"]), width)
            assert [tuple(result["tokens"]) for result in results] == [one_id for one_id, _ in expected]
        assert wide.metric("compilations_total", cause="request") == 0


def test_short_answers_are_counted(server):
    before = server.metric("short_answers_total")
    assert len(server.answer(PLAIN | {"allow": ["i1", "i2"], "k": 2})["results"]) == 2
    assert len(server.answer(PLAIN | {"allow": ["i1", "i2"]})["results"]) == 2
    assert server.metric("short_answers_total") == before + 1


def test_the_token(server):
    with httpx.Client(base_url=server.url, trust_env=False) as client:
        for header in [b"", b"Bearer", b"Bearer wrong", b"Basic " + TOKEN.encode(), b"Bearer \xe9"]:
            response = client.post("/v1/retrieve", json=PLAIN, headers={b"Authorization": header})
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        paths = ["/metrics", "/openapi.json", "/healthz", "/readyz", "/docs", "/redoc"]
        assert [client.get(path).status_code for path in paths] == [401, 401, 200, 200, 404, 404]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": [SECRET]}, "prompt"),
        ({"prompt": [1] * 17}, "16"),
        ({"history": ["nobody"]}, "history"),
        (PLAIN | {"top": 3}, "top"),
        (PLAIN | {"k": 0}, "k"),
        (PLAIN | {"subset": "odd"}, "subset"),
        (PLAIN | {"where": "cost < 3"}, "where"),
        (PLAIN | {"boost": "price +"}, "boost"),
        (PLAIN | {"exclude": [f"i{number}" for number in range(1025)]}, "exclude"),
        (PLAIN | {"fields": ["cost"]}, "fields"),
        ([PLAIN], "prompt"),
    ],
)
def test_a_bad_request_names_its_key(server, fields, named):
    response = server.post(fields)
    assert response.status_code == 422 and named in response.json()["detail"]


def test_the_size_of_a_body_is_limited_as_it_arrives(server):
    with server.send_head("Content-Length: 2000001") as connection:
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    with server.send_head("Transfer-Encoding: chunked") as connection:
        connection.sendall(b"%x\r\n%s\r\n" % (2_000_001, b" " * 2_000_001))  # and the body never ends
        assert connection.recv(99).startswith(b"HTTP/1.1 413")
    assert server.client.post("/v1/retrieve", content=b" " * 3_000_000).status_code == 413
    assert server.client.post("/v1/retrieve", content=b"{").status_code == 400


def test_slow_bodies_take_no_place_in_the_queue(server):
    connections = [server.send_head("Content-Length: 20") for _ in range(QUEUE + 1)]
    assert server.answer(PLAIN)["results"]
    for connection in connections:
        with connection:
            assert connection.recv(99).startswith(b"HTTP/1.1 408")


def test_waiting_requests_share_a_batch_whatever_their_rules(server):
    rules = [{}, {"where": "price < 50"}, {"boost": "price / 50"}, {"exclude": ["i1"], "subset": "even"}]
    alone = [server.answer(PLAIN | rule) for rule in rules]
    with server.busy():
        before = server.metric("batch_size_count")
        together = [server.later(PLAIN | rule) for rule in rules]
        until(lambda: server.metric("queue_depth") == 4)
    assert [response.result().json() for response in together] == alone
    assert server.metric("batch_size_count") == before + 2  # theirs, and the one that they waited for


@pytest.mark.parametrize(
    "slow",
    [{"where": "price > 7"}, {"allow": [f"i{number}" for number in range(100_000)]}],
    ids=["a new filter", "a long list"],
)
def test_slow_checks_are_bounded_and_hold_up_nobody(server, slow):
    known = PLAIN | {"where": "price < 9"}
    server.answer(known)
    with server.gate("slow") as reached:
        stuck = [server.later(PLAIN | {"id": "slow"} | slow) for _ in range(QUEUE)]
        reached()
        until(lambda: server.metric("requests_in_flight") == QUEUE)
        assert server.answer(PLAIN)["results"] and server.answer(known)["results"]
        until(lambda: any(response.done() for response in stuck))  # the one that gave up its place
    assert sorted(response.result().status_code for response in stuck) == [200] * (QUEUE - 1) + [503]


def test_overload_is_refused_at_once(server):
    with server.busy() as held:
        accepted = [held, *(server.later(PLAIN) for _ in range(QUEUE - 1))]
        until(lambda: server.metric("requests_in_flight") == QUEUE)
        for _ in range(4 * QUEUE):
            response = server.post(PLAIN)
            assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert server.client.get("/readyz").status_code == 200
    assert [response.result().status_code for response in accepted] == [200] * QUEUE


def test_the_request_of_a_client_that_hangs_up_is_dropped(server):
    body = json.dumps(PLAIN).encode()
    with server.busy() as held:
        searched = server.metric("batch_size_sum")
        with server.send_head(f"Content-Length: {len(body)}") as connection:
            connection.sendall(body)
            until(lambda: server.metric("queue_depth") == 1)
        server.send_head("Content-Length: 20").close()
        until(lambda: server.metric("requests_total", status="499") == 2)
        assert server.metric("requests_in_flight") == 1
    held.result()
    server.answer(PLAIN)
    assert server.metric("batch_size_sum") == searched + 2


def test_a_request_that_breaks_its_batch_harms_no_other(server):
    expected = server.answer(PLAIN)
    with server.busy():
        responses = [server.later(PLAIN), server.later({"id": "break", "prompt": [777, 778]})]
        until(lambda: server.metric("queue_depth") == 2)
    assert responses[0].result().json() == expected and responses[1].result().status_code == 500
    assert "failed with RuntimeError" in server.log() and "777 778" not in server.log()


def test_schemathesis_finds_no_fault(server):
    schema, modes, run, statuses = fuzzer(server, TOKEN)

    def with_a_good_prompt(body):
        """So that the other keys get past the first check."""
        return PLAIN | {key: body[key] for key in body.keys() - {"prompt", "text", "messages", "history"}}

    for path in ("/healthz", "/readyz", "/metrics"):
        run(schema[path]["GET"], modes.POSITIVE, 1)
    retrieve = schema["/v1/retrieve"]["POST"]
    run(retrieve, modes.POSITIVE, 40)
    run(retrieve, modes.POSITIVE, 80, with_a_good_prompt)
    run(retrieve, modes.NEGATIVE, 40)
    assert {200, 422} <= statuses


def test_sigterm_finishes_what_was_accepted(server):
    """This ends the server, so it comes last."""
    expected = server.answer(PLAIN)
    assert server.metric("compilations_total", cause="request") == 0
    assert server.post({"prompt": [SECRET]}).status_code == 422
    with server.gate("slow") as reached:
        checking = server.later(PLAIN | {"id": "slow", "where": "price > 11"})
        reached()
        with server.busy():
            queued = [server.later(PLAIN) for _ in range(6)]
            until(lambda: server.metric("queue_depth") == 6)
            server.process.send_signal(signal.SIGTERM)
            until(server.is_closed)
        assert [response.result().json() for response in queued] == [expected] * 6
    assert checking.result().status_code == 200
    assert server.ending() == 0
    assert TOKEN not in server.log() and str(SECRET) not in server.log() and "Traceback" not in server.log()
