"""A server answers while it still compiles, and its processes keep the same prompts."""

import pytest

import static_dist as sd
from static_dist.retrieval import Retriever
from tests import checkpoints
from tests.retrieval.test_prompt_cache import INDEX, LONGEST, TOKENS, growing_prompts
from tests.server import running
from tests.server.running import Server, until

pytestmark = pytest.mark.slow


def test_two_processes_with_a_tiny_cache_answer_as_with_none(tmp_path):
    folder = checkpoints.write_with_numpy(tmp_path / "model", max_position_embeddings=256)
    (tmp_path / "mesh.yaml").write_text("platform: cpu\nmesh: {data: 2, index: 1, model: 2}")
    INDEX.save(tmp_path / "index")
    flags = [f"--checkpoint={folder}", f"--token_format={TOKENS['token_format']}", "--nodetect_cluster"]
    flags += [
        "--beam_size=3",
        "--max_beam_size=3",
        f"--max_prompt_tokens={LONGEST}",
        "--prompt_cache_bytes=1",
    ]
    flags += [f"--config={tmp_path}/mesh.yaml", "--local_processes=2", "--batch_size=2"]
    requests = [{"id": at, "prompt": prompt} for at, prompt in enumerate(growing_prompts(24, seed=3))]
    with Server.of_index(tmp_path, *flags, "--spare=0", model=[]) as server:
        server.ready()
        answers = [server.answer(request) for request in requests[:12]]
        sd.update_index(server.index, remove=["i0"])
        server.wait_for_version(running.version_of(server.index))
        answers += [response.result().json() for response in [*map(server.later, requests[12:])]]
        hits, misses = (server.metric(f"prompt_cache_{name}_total") for name in ("hits", "misses"))
        assert hits and hits + misses == 1 + sum(len(each["prompt"]) for each in requests)  # 1 to warm up
        assert server.metric("prompt_cache_bytes") > 0
        assert server.metric("compilations_total", cause="request") == 0
    uncached = Retriever(INDEX, checkpoint=folder, beam_size=3, prompt_cache_bytes=0, **TOKENS)
    requests[12:] = [request | {"exclude": ["i0"]} for request in requests[12:]]
    for answer, expected in zip(answers, uncached.retrieve(requests), strict=True):
        running.assert_same({key: answer[key] for key in expected}, expected)


def test_a_request_that_waits_for_its_program_holds_up_no_other(tmp_path):
    with Server.of_index(tmp_path, "--batch_size=1") as server, server.gate("compile") as reached:
        server.ready()
        reached()
        wide = server.later({"prompt": [5], "beam_size": 9})
        until(lambda: server.metric("queue_depth") == 1)
        assert len(server.answer({"prompt": [5], "where": "price < 90", "boost": "price"})["results"]) == 6
        assert not wide.done()
        (server.gates / "compile").rename(server.gates / "open")
        assert len(wide.result().json()["results"]) == 9
        (server.gates / "open").rename(server.gates / "compile")


def test_compile_only_fills_the_cache_and_exits(tmp_path):
    flags = ["--batch_size=1", "--max_beam_size=6", "--spare=0", f"--compilation_cache={tmp_path}/programs"]
    with Server.of_index(tmp_path, "--compile_only", *flags) as server:
        assert server.ending() == 0
    assert len(list(tmp_path.glob("programs/*search_prompts*"))) == 2  # with rules, and without
