"""The code blocks of the released README and docs run unchanged, beside small files of the names that they use."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import static_dist as sd

pytestmark = pytest.mark.slow

COMMIT = "9b1716f"
ROOT = Path(__file__).parents[2]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHON_PAGES = [
    "README.md",
    "docs/catalogs.md",
    "docs/command-line.md",
    "docs/grammars.md",
    "docs/rules-and-updates.md",
    "docs/sampling.md",
    "docs/search.md",
    "docs/text.md",
]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def blocks(page, language):
    shown = subprocess.run(
        ["git", "show", f"{COMMIT}:{page}"], cwd=ROOT, capture_output=True, encoding="utf-8"
    )
    if shown.returncode:
        unavailable(f"needs the commit {COMMIT} in the history: {shown.stderr.strip()}")
    found = re.findall(rf"```{language}\n(.*?) *```", shown.stdout, re.DOTALL)
    assert found, f"{page} has no {language} block"
    return [textwrap.dedent(block) for block in found]


def need_model(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except (huggingface_hub.errors.LocalEntryNotFoundError, huggingface_hub.errors.HfHubHTTPError):
        unavailable(f"needs {name} from the Hugging Face hub")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty working folder, in which `python` and `static-dist` are those under test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    Path("bin").mkdir()
    Path("examples").symlink_to(ROOT / "examples")
    program("python", f'exec {shlex.quote(sys.executable)} "$@"')
    program("static-dist", 'exec python -P -m static_dist.launch "$@"')


def program(name, script):
    Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def shell(script):
    return run("bash", "-e", "-c", script)


def python(*parts):
    return run("python", "-c", "\n".join(parts))


def write_table(path, **columns):
    pq.write_table(pa.table(columns), path)


def write_shop(path):
    write_table(path, item=["a", "b", "c"], sid=[[12, 7, 200], [12, 7, 3], [1, 2, 3]], stock=[5, 0, 1])


def write_index():
    ids, items = [[12, 7, 200], [1, 2, 3], [4, 5, 6]], ["B0020YLEYK", "B004756YJA", "stale"]
    sd.build_index(ids, 256, item_ids=items, subsets={"fresh": [True, True, False]}).save("index")


def write_request():
    Path("in.jsonl").write_text('{"id": "u1", "prompt": [3, 17]}\n')


def results(path="out.jsonl"):
    return json.loads(Path(path).read_text().splitlines()[0])["results"]


def items_found():
    return sorted(item for result in results() for item in result["items"])


@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_python_blocks_run_in_order(page):
    assert python(*blocks(page, "python"), "print('finished')").endswith("finished\n")


def test_the_grammar_fragment():
    need_model(SMOLLM)
    model = """
import numpy as np
from static_dist import sharding
mesh = sharding.load_mesh("cpu-1")
params, cache, first_logits = None, (), np.zeros((1, 49152), np.float32)
def step(params, cache, tokens, position):
    return np.zeros((*tokens.shape, 49152), np.float32), cache
"""
    check = "print(bool(result.valid[0, 0]) and person.accepts(result.tokens[0, 0]))"
    assert python(model, *blocks("docs/grammars.md", "py"), check) == "True\n"


@pytest.mark.torch
def test_the_transformers_fragment():
    pytest.importorskip("torch")
    model = """
import torch, transformers
sizes = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
model, inputs = transformers.GPT2LMHeadModel(sizes).eval(), {"input_ids": torch.tensor([[5, 6]])}
generate = model.generate
model.generate = lambda **options: print(index.items(generate(**options)[0, 2:].numpy()))
"""
    printed = python(*blocks("docs/text.md", "python"), model, *blocks("docs/text.md", "py"))
    assert printed in ("[0]\n", "[1]\n", "[2]\n")


def test_the_make_targets_exist():
    """These blocks install packages and run whole suites, so `make` only prints what it would do."""
    script = blocks("README.md", "sh")[0] + blocks("docs/benchmarks.md", "sh")[0]
    lines = [shlex.split(line, comments=True) for line in script.splitlines() if line.startswith("make ")]
    assert len(lines) == 5
    for _, *arguments in lines:
        assert run("make", "--dry-run", "--no-print-directory", "-C", ROOT, *arguments)


def test_the_readme_builds_and_decodes_with_the_documented_model():
    write_shop("items.parquet")
    write_request()
    Path("my_model.py").write_text(blocks("docs/command-line.md", "python")[0])
    shell(blocks("README.md", "sh")[1])
    assert items_found() == ["a", "c"]


def test_build_and_inspect():
    Path("items").mkdir()
    write_shop("items/0.parquet")
    shell(blocks("docs/catalogs.md", "sh")[0])
    index = sd.load_index("index")
    assert (index.num_items, index.vocab_size) == (2, 2048)


def test_decode_answers_the_documented_request():
    write_index()
    request, answer = blocks("docs/command-line.md", "json")[0].splitlines()
    Path("in.jsonl").write_text(request + "\n")
    shell(blocks("docs/command-line.md", "sh")[0])
    (found,), (documented,) = results(), json.loads(answer)["results"]
    assert found.keys() >= documented.keys()
    assert (found["tokens"], found["items"]) == (documented["tokens"], documented["items"])


def test_the_documented_config_plans():
    Path("mesh.yaml").write_text(blocks("docs/command-line.md", "yaml")[0])
    assert "16" in shell("static-dist plan --items=1e6 --config=mesh.yaml")


def test_update_and_compact():
    write_index()
    write_table("new.parquet", item=["new"], sid=[[9, 9, 9]])
    Path("gone.txt").write_text("stale\n")
    shell(blocks("docs/rules-and-updates.md", "sh")[0])
    assert sd.load_index("index").items_batch([[9, 9, 9], [4, 5, 6]]) == [["new"], []]


def test_plan():
    write_index()
    assert "shard" in shell(blocks("docs/pods.md", "sh")[0])


def test_local_processes():
    write_index()
    write_request()
    shell(blocks("docs/pods.md", "sh")[1])
    assert items_found() == ["B0020YLEYK", "B004756YJA", "stale"]


def test_the_cluster_scripts_are_where_the_page_says():
    """Stand-ins for the clusters' programs print what they are asked to run."""
    Path("launch").symlink_to(ROOT / "launch")
    program("gcloud", 'echo "$@"')
    program("srun", 'echo "$@"')
    program("sbatch", 'shift; exec bash "$@"')
    on_tpus, on_slurm = shell(blocks("docs/pods.md", "sh")[2]).splitlines()
    assert "static-dist decode --config=tpu-v5e-16" in on_tpus
    assert "static-dist decode --config=gpu-8" in on_slurm


def test_a_build_from_text():
    need_model("openai-community/gpt2")
    Path("names.txt").write_text("Oslo\nNew York\n")
    shell(blocks("docs/text.md", "sh")[0])
    assert sd.load_index("index").items([968, 1971]) == ["New York"]


def test_a_language_model_answers_from_a_list():
    need_model(SMOLLM)
    Path("cities.txt").write_text("Lima\nOslo\nParis\n")
    assert shell(blocks("docs/text.md", "sh")[1]).splitlines()[1].endswith("Oslo")


def test_decode_with_a_schema():
    need_model(SMOLLM)
    Path("person.json").write_text('{"enum": ["Ada", "Alan"]}')
    write_request()
    shell(blocks("docs/grammars.md", "sh")[0])
    assert json.loads(results()[0]["text"]) in ("Ada", "Alan")


def test_the_cold_start_experiment_and_its_model():
    need_model("Xenova/all-MiniLM-L6-v2")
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
    commands = "".join(blocks("docs/cold-start.md", "sh"))
    shell(commands.replace("--cold=0.02", "--cold=0.02 --rqvae_steps=20 --steps=40"))  # train briefly
    assert {item for result in results("answers.jsonl") for item in result["items"]} <= {98, 99}
    assert results("answers.jsonl")
