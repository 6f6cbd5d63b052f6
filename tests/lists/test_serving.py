"""Names in JSON over HTTP, while the catalog and the model change."""

import json
import signal

import pytest

import static_dist as sd
from tests import checkpoints
from tests.server.running import Server, until, version_of

SCHEMA = {"type": "array", "items": {"x-catalog": True}, "uniqueItems": True, "minItems": 3, "maxItems": 3}


@pytest.mark.slow
def test_an_item_that_is_removed_while_serving_is_in_no_later_output(tmp_path, tokenizer_file):
    def catalog(rows):
        (tmp_path / "items.csv").write_text("item,name\n" + "\n".join(rows))
        return sd.read_catalog(tmp_path / "items.csv", tokenizer=tmp_path / "model", item_column="item")

    def train(seed):
        model = checkpoints.write_with_numpy(
            tmp_path / f"{seed}", words=tokenizer_file, seed=seed, eos_token_id=0
        )
        (tmp_path / "link").symlink_to(model)
        (tmp_path / "link").replace(tmp_path / "model")

    def arrays(**rules):
        answer = server.answer({"text": "yes", **rules})
        assert len(answer["results"]) in (0, 16) and answer["version"] == version_of(server.index)
        return [frozenset(json.loads(result["text"])) for result in answer["results"]]

    train(0)
    sd.build_index(catalog(["o,Oslo", "l,Lima", "q,Quito", "r,Rome"])).save(tmp_path / "index")
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    flags = [
        f"--json_schema={tmp_path}/schema.json",
        "--max_length=16",
        "--num_samples=16",
        "--temperature=50",
    ]
    with Server.of_index(
        tmp_path, *flags, "--batch_size=1", model=[f"--checkpoint={tmp_path}/model"]
    ) as server:
        server.warm()
        assert frozenset.union(*arrays()) == {"Oslo", "Lima", "Quito", "Rome"}
        assert set(arrays(exclude=["r"])) == {frozenset(["Oslo", "Lima", "Quito"])}
        assert (
            server.post({"text": "yes", "boost": "1"}).json()["detail"] == "boost cannot go with json_schema"
        )

        sd.update_index(server.index, remove=["o"])
        server.wait_for_version(version_of(server.index))
        assert set(arrays()) == {frozenset(["Lima", "Quito", "Rome"])}
        assert arrays(exclude=["r"]) == []

        # The index now gets its first item with two names.
        sd.update_index(server.index, add=catalog(["b,Bern", 'b,"a""b"']), remove=["l"])
        server.wait_for_version(version_of(server.index))
        before = server.answer({"text": "yes"})["model_version"]
        train(1)
        server.process.send_signal(signal.SIGHUP)
        until(lambda: server.answer({"text": "yes"})["model_version"] != before)
        assert set(arrays()) == {frozenset([name, "Quito", "Rome"]) for name in ("Bern", 'a"b')}
        assert not any(server.metric("compilations_total", cause=cause) for cause in ("request", "index"))
        chat = {"model": "any", "messages": [{"role": "user", "content": "yes"}], "allow": ["b", "q", "r"]}
        [choice] = server.client.post("/v1/chat/completions", json=chat).json()["choices"]
        assert len(json.loads(choice["message"]["content"])) == len(choice["list"]) == 3
