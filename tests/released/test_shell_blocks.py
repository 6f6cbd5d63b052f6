"""The shell blocks of each release's pages run, beside small files and tiny checkpoints of the names that they use."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import static_dist as sd
from static_dist import sharding
from tests import checkpoints, support
from tests.released.pages import COMMITS, blocks, pages
from tests.server.running import until

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHOP = {
    "comb": ["<a_2>", "<b_0>"],
    "soap": ["<a_10>", "<b_1>"],
    "brush": ["<a_2>", "<b_1>"],
    "B004756YJA": ["<a_10>", "<b_0>"],
    "B00A0D0XT4": ["<a_3>", "<b_0>"],
}
# Not run: it sets the allocator's variables.
tested = {("0.2.0", "docs/next-item.md", 1)}


def each(*places):
    """Gives a test the `script` of each "RELEASE PAGE NUMBER...", once if several have the same words."""
    cases = {}
    for place in places:
        release, name, *numbers = place.split()
        page = "README.md" if name == "README" else f"docs/{name}.md"
        tested.update((release, page, int(number)) for number in numbers)
        script = "".join(blocks(release, page, "sh")[int(number)] for number in numbers)
        cases.setdefault(tuple(script.split()), pytest.param(script, id=place.replace(" ", "-")))
    return pytest.mark.parametrize("script", list(cases.values()))


def test_every_block_has_a_test():
    assert tested == {
        (release, page, number)
        for release in COMMITS
        for page in pages(release)
        for number in range(len(blocks(release, page, "sh")))
    }


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working folder, in which `python` and `static-dist` are those under test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("bin").mkdir()
    for name in ("examples", "benchmarks"):
        Path(name).symlink_to(support.ROOT / name)
    program("python", f'exec {shlex.quote(sys.executable)} "$@"')
    program("static-dist", 'exec python -P -m static_dist.launch "$@"')


def program(name, script):
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


def shell(script):
    done = subprocess.run(["bash", "-e", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_table(path, **columns):
    pq.write_table(pa.table(columns), path)


def write_stock(path):
    write_table(path, item=["a", "b", "c"], sid=[[12, 7, 200], [12, 7, 3], [1, 2, 3]], stock=[5, 0, 1])


def write_index():
    ids, items = [[12, 7, 200], [1, 2, 3], [4, 5, 6]], ["B0020YLEYK", "B004756YJA", "stale"]
    sd.build_index(ids, 256, item_ids=items, subsets={"fresh": [True, True, False]}).save("index")


def write_request(line='{"id": "u1", "prompt": [3, 17]}'):
    Path("in.jsonl").write_text(line.strip() + "\n")


def write_model(name, context=64):
    """A tiny Llama that can write any text, and the shop's IDs. A folder comes before a name on the hub."""
    checkpoints.write_with_numpy(
        name, [[code] for code in range(300)], eos_token_id=0, max_position_embeddings=context
    )
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_end|>", "<|im_start|>", "<|sid_begin|>", "<|sid_end|>"]
    tokenizer.train_from_iterator([], 260, show_progress=False, special_tokens=special)
    tokenizer.add_tokens(sorted({token for one_id in SHOP.values() for token in one_id}))
    tokenizer.save(f"{name}/tokenizer.json")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": special[0]}
    Path(name, "tokenizer_config.json").write_text(json.dumps(settings))


def write_shop():
    """The files that go with `--checkpoint=my-model`."""
    write_model("my-model")
    Path("items.json").write_text(json.dumps(SHOP))
    fields = {"price": [4, 9, 50, 60, 70], "brand": list("AABBC"), "bid": [0.5] * 5}
    write_table("items.parquet", item=list(SHOP), sid=list(SHOP.values()), **fields)
    catalog = sd.read_catalog("items.parquet", subsets={"fresh": "price != 50"})
    sd.build_index(catalog).save("index")
    write_request('{"id": "u1", "history": ["comb"]}')


def results(path="out.jsonl"):
    return support.read_answers(path)[0]["results"]


def items_in(results):
    return sorted(item for result in results for item in result["items"])


@each("0.1.0 README 0", "0.1.0 benchmarks 0", "0.2.0 README 0", "0.2.0 benchmarks 1")
def test_the_make_targets_exist(script):
    """These blocks install packages and run whole suites, so `make` only prints what it would do."""
    lines = re.findall(r"^make (.*)", script, re.MULTILINE)
    assert lines
    for line in lines:
        assert shell(f"make --dry-run --no-print-directory -C {support.ROOT} {line}")


@each("0.2.0 benchmarks 0 2", "0.2.0 models 0 1", "0.2.0 next-item 0 2 3 4")
def test_the_long_experiments_take_their_flags(script):
    """Other tests run the examples, on less data."""
    for line in script.splitlines():
        command, *flags = line.partition("#")[0].split(" --")
        offered = subprocess.run([*command.split(), "--help"], capture_output=True, text=True).stdout
        assert offered and all(f"--{flag.partition('=')[0]}" in offered for flag in flags), line


@each("0.1.0 README 1")
def test_a_build_and_a_decode_with_the_documented_model(script):
    write_stock("items.parquet")
    write_request()
    Path("my_model.py").write_text(blocks("0.1.0", "docs/command-line.md", "python")[0])
    shell(script)
    assert items_in(results()) == ["a", "c"]


@each("0.1.0 catalogs 0", "0.2.0 catalogs 0")
def test_build_and_inspect(script):
    Path("items").mkdir()
    write_stock("items/0.parquet")
    shell(script)
    index = sd.load_index("index")
    assert (index.num_items, index.vocab_size) == (2, 2048)


@each("0.2.0 catalogs 1")
def test_a_build_with_fields(script):
    Path("items.csv").write_text("item,sid,price,brand,tags\ncomb,1 2,4.5,Ada,hair|wood\n")
    shell(script)
    assert sd.load_index("index").fields == {"price": "DOUBLE", "brand": "VARCHAR", "tags": "VARCHAR[]"}


@each("0.1.0 command-line 0")
def test_decode_answers_the_documented_request(script):
    write_index()
    request, answer = blocks("0.1.0", "docs/command-line.md", "json")[0].splitlines()
    write_request(request)
    shell(script)
    (found,), (documented,) = results(), json.loads(answer)["results"]
    assert found.keys() >= documented.keys()
    assert (found["tokens"], found["items"]) == (documented["tokens"], documented["items"])


@each("0.2.0 command-line 0")
def test_a_checkpoint_answers_the_documented_request(script):
    write_shop()
    request, answer = blocks("0.2.0", "docs/command-line.md", "json")
    write_request(request)
    shell(script)
    assert support.read_answers("out.jsonl")[0].keys() >= json.loads(answer).keys()
    assert items_in(results()) == ["B00A0D0XT4", "comb", "soap"]


@each("0.2.0 checkpoints 0", "0.2.0 checkpoints 1", "0.2.0 requests 0")
def test_a_checkpoint_ranks_the_shop(script):
    write_shop()
    shell(script)
    assert items_in(results()) == sorted(SHOP)


@each("0.2.0 evaluation 0")
def test_evaluate(script):
    write_shop()
    Path("test.jsonl").write_text(blocks("0.2.0", "docs/evaluation.md", "json")[0])
    assert re.search(r"recall@5\D+1\.0", shell(script), re.IGNORECASE)


@pytest.mark.parametrize("place", [("0.1.0", "docs/command-line.md"), ("0.2.0", "docs/meshes.md")])
def test_the_documented_config_plans(place):
    Path("mesh.yaml").write_text(blocks(*place, "yaml")[0])
    assert "16" in shell("static-dist plan --items=1e6 --config=mesh.yaml")


@each("0.1.0 rules-and-updates 0", "0.2.0 updates 1")
def test_update_and_compact(script):
    write_index()
    write_table("new.parquet", item=["new"], sid=[[9, 9, 9]])
    Path("gone.txt").write_text("stale\n")
    shell(script)
    assert sd.load_index("index").items_batch([[9, 9, 9], [4, 5, 6]]) == [["new"], []]


@each("0.2.0 updates 0")
def test_an_update_with_the_documented_file_of_values(script):
    fields = {"price": [1.5, 2.5, 3.5], "stock": [1, 1, 1]}
    sd.build_index([[0], [1], [2]], 4, item_ids=["A-1", "A-2", "stale"], fields=fields).save("index")
    write_table("new.parquet", item=["new"], sid=[[3]], price=[4.5], stock=[1])
    Path("gone.txt").write_text("stale\n")
    Path("prices.csv").write_text(blocks("0.2.0", "docs/updates.md", "text")[0])
    shell(script)
    batch = sharding.place(sd.load_index("index")).restrict(where=["stock = 12", "price IS NULL", None])
    found = batch.items([[[0], [1], [2], [3]]] * 3)
    found = [[item for items in request for item in items] for request in found]
    assert found == [["A-1"], ["A-2"], ["A-1", "A-2", "new"]]


@each("0.1.0 pods 0", "0.2.0 pods 0 1")
def test_plan(script):
    write_index()
    assert "shard" in shell(script)


@each("0.2.0 pods 2")
def test_plan_compiles_or_names_the_compiler_to_install(script):
    """`make test-gpu` has that compiler."""
    printed = shell(f"{script.strip()} 2>&1 || true")
    assert "cuda-compiler" in printed or "compiled" in printed.lower(), printed


@each("0.1.0 pods 1", "0.2.0 pods 3")
def test_local_processes(script):
    write_index()
    write_request()
    shell(script)
    assert items_in(results()) == ["B0020YLEYK", "B004756YJA", "stale"]


@each("0.1.0 pods 2", "0.2.0 pods 4 5")
def test_the_cluster_scripts_are_where_the_page_says(script):
    """Stand-ins for the clusters' programs print what they are asked to run."""
    Path("launch").symlink_to(support.ROOT / "launch")
    program("pip", "mkdir dist; touch dist/static_dist-0.whl")
    program("gcloud", 'echo "$@"')
    program("srun", 'echo "$@"')
    program("sbatch", 'shift; exec bash "$@"')
    *_, on_tpus, on_slurm = shell(script).splitlines()
    assert re.search("static-dist decode .*--config=tpu-v5e-16", on_tpus)
    assert re.search("static-dist decode .*--config=gpu-8", on_slurm)


@each("0.1.0 text 0", "0.2.0 text 0")
def test_a_build_from_text(script):
    support.hub_model("openai-community/gpt2")
    Path("names.txt").write_text("Oslo\nNew York\n")
    shell(script)
    assert sd.load_index("index").items([968, 1971]) == ["New York"]


@each("0.2.0 README 1", "0.2.0 checkpoints 2")
def test_the_real_checkpoint_gives_the_documented_answer(script):
    support.hub_model(SMOLLM)
    Path("cities.txt").write_text("Lima\nOslo\nRome\nStockholm\nCopenhagen\nHelsinki\n")
    request, answer = blocks("0.2.0", "README.md", "json")
    write_request(request)
    shell(script)
    (documented,) = json.loads(answer)["results"]
    assert results() == [documented | {"score": pytest.approx(documented["score"], abs=1e-2)}]


@each("0.1.0 text 1", "0.2.0 text 1")
def test_a_language_model_answers_from_a_list(script):
    write_model(SMOLLM, context=1024)
    Path("cities.txt").write_text("Lima\nOslo\n")
    assert sorted(line.split()[-1] for line in shell(script).splitlines()[1:]) == ["Lima", "Oslo"]


@each("0.1.0 grammars 0", "0.2.0 grammars 0", "0.2.0 reasoning 0")
def test_decode_with_a_schema(script):
    write_model(SMOLLM, context=1024)
    for name in ("person.json", "answer.json"):
        Path(name).write_text('{"enum": ["Ada", "Alan"]}')
    write_request()
    shell(script)
    assert json.loads(results()[0]["text"]) in ("Ada", "Alan")


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextlib.contextmanager
def serving(command, port, until_path="/readyz"):
    """Runs a `serve` line, but on loopback, on a free port, and with few shapes to compile."""
    command = re.sub(r" (--host=\S+|--port=\d+|&)", "", command)
    command = f"exec {command} --host=127.0.0.1 --port={port} --nodetect_cluster"
    command += " --batch_size=1 --max_prompt_tokens=16"
    server = subprocess.Popen(["bash", "-c", command], start_new_session=True)

    def answers():
        assert server.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}{until_path}", trust_env=False).is_success

    try:
        until(answers)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


@each("0.2.0 README 2", "0.2.0 serving 0 1")
def test_serve_answers_the_documented_call(script, port):
    write_shop()
    build, serve, call = script.splitlines()
    shell(build)
    with serving(serve, port):
        answer = json.loads(shell(call.replace(":8000/", f":{port}/")))
    assert answer.keys() >= {"results", "certain", "version"}
    assert items_in(answer["results"]) == ["comb", "soap"]


@each("0.2.0 serving 2")
def test_the_writes_to_a_served_index(script):
    write_shop()
    shell(script.splitlines()[-1])
    write_table("new.parquet", item=["new"], sid=[["<a_3>", "<b_1>"]], price=[1], brand=["A"])
    Path("sold_out.txt").write_text("comb\n")
    shell(script)
    assert sd.load_index("index").items_batch([[3, 1], [2, 0]]) == [[], ["comb"]]


@each("0.2.0 serving 3", "0.2.0 serving 4")
def test_serve_starts_with_a_token_or_in_two_processes(script, port):
    write_shop()
    *before, serve = script.splitlines()
    shell("\n".join(before))
    with serving(serve, port, until_path="/healthz"):
        response = httpx.post(f"http://127.0.0.1:{port}/v1/retrieve", json={}, trust_env=False)
    assert (response.status_code == 401) == ("--token_file" in serve)


@pytest.mark.torch
@each("0.1.0 cold-start 0 1", "0.2.0 cold-start 0 1")
def test_the_cold_start_experiment_and_its_model(script):
    pytest.importorskip("sentence_transformers")
    support.hub_model("sentence-transformers/all-MiniLM-L6-v2")
    rng, kinds = np.random.default_rng(0), ["lipstick", "soap", "comb", "perfume", "mirror"]
    write_table(
        "beauty_items.parquet",
        item=range(100),
        title=[f"{kinds[item % 5]} {item}" for item in range(100)],
        categories=["beauty"] * 100,
    )
    bought = np.concatenate([np.sort(rng.choice(range(user % 5, 100, 5), 4, False)) for user in range(300)])
    users, positions = np.divmod(np.arange(len(bought)), 4)
    write_table("beauty_interactions.parquet", user=users, position=positions, item=bought, time=bought)
    shell(script.replace("--cold=0.02", "--cold=0.02 --minutes=0.02"))  # train briefly
    assert results("answers.jsonl") and set(items_in(results("answers.jsonl"))) <= {98, 99}
