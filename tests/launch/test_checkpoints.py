"""`build`, and then `decode --checkpoint`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from static_dist.retrieval import Retriever
from tests import checkpoints, reference, support
from tests.launch.conftest import DECODE

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_lines(path, requests):
    Path(path).write_text("".join(json.dumps({"id": n} | fields) + "\n" for n, fields in enumerate(requests)))


@pytest.fixture
def built(cli):
    """A catalog that spells its codes, its index, a checkpoint for it, and requests."""
    ids = checkpoints.catalog()
    Path("items.json").write_text(
        json.dumps({f"i{row}": checkpoints.spell(one) for row, one in enumerate(ids)})
    )
    checkpoints.write_with_numpy("model")
    cli("build --catalog=items.json --output=index")
    requests = [
        {"history": ["i1", "i7"], "k": 2},
        {"text": "the red comb"},
        {"history": ["i3"], "exclude": ["i3"]},
    ]
    write_lines("in.jsonl", requests)
    return requests


@pytest.mark.torch
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_real_catalog_and_a_checkpoint_need_no_other_flag(cli, backend):
    pytest.importorskip("torch")
    path = support.shared_file("data/catalogs/office.index.json")
    catalog = {
        item: [int(token[3:-1]) for token in tokens] for item, tokens in json.loads(path.read_text()).items()
    }
    ids = np.array(list(catalog.values()))
    folder = checkpoints.write("model", "qwen2", ids)
    histories = [["0", "17", "3000"], ["5"], ["8", "9"]]
    write_lines("in.jsonl", [{"history": history} for history in histories])

    cli(f"build --catalog={path} --output=index")
    cli(f"{DECODE} --checkpoint=model" + (" --backend=torch" if backend == "torch" else ""))

    model = checkpoints.load_torch(folder)
    table = checkpoints.token_map(folder, 3, 256)
    for history, answer in zip(histories, support.read_answers("out.jsonl"), strict=True):
        prompt = [table[level, code] for item in history for level, code in enumerate(catalog[item])]
        expected = checkpoints.beam_search(model, prompt, ids, table, 20)
        assert [tuple(result["tokens"]) for result in answer["results"]] == [one_id for one_id, _ in expected]
        for result, (one_id, score) in zip(answer["results"], expected, strict=True):
            assert result["score"] == pytest.approx(score, abs=1e-3)
            assert list(map(str, result["items"])) == [
                i for i, codes in catalog.items() if tuple(codes) == one_id
            ]


@pytest.mark.slow
def test_the_flags_reach_the_retriever_and_another_checkpoint_cannot_resume(cli, built, monkeypatch):
    options = {
        "prompt_template": "user bought {history} .",
        "id_prefix": "<|sid_begin|>",
        "id_suffix": "<|sid_end|>",
        "id_separator": " , ",
        "answer_prefix": ":",
        "beam_size": 3,
        "batch_size": 4,
    }
    command = f"{DECODE} --checkpoint=model " + " ".join(
        f"'--{name}={value}'" for name, value in options.items()
    )
    with monkeypatch.context() as patch:
        patch.setattr("static_dist.retrieval.AnswerFile.finish", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            cli(command)
    checkpoints.write_with_numpy("model", seed=1)
    assert "differs in its checkpoint" in cli(command, fails=True)
    checkpoints.write_with_numpy("model")
    assert "differs in its dtype" in cli(f"{command} --dtype=bfloat16", fails=True)
    assert "differs in its prompt settings" in cli(f"{command} --answer_prefix=", fails=True)
    assert "Resuming after 3 answers" in cli(command)
    direct = Retriever("index", checkpoint="model", **options).retrieve(built)
    assert support.read_answers("out.jsonl") == [{"id": n} | answer for n, answer in enumerate(direct)]


@pytest.mark.slow
def test_two_processes_share_the_weights_and_the_index(cli, built):
    flags = [*DECODE.split(), "--checkpoint=model", "--beam_size=3", "--id_separator=", "--nodetect_cluster"]
    cli(" ".join(flags))
    alone = support.read_answers("out.jsonl")
    flags += ["--local_processes=2", "--mesh_index=2", "--mesh_model=2", "--output=shared.jsonl"]
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)}
    subprocess.run(
        [sys.executable, "-m", "static_dist.launch", *flags], env=environment, check=True, timeout=240
    )
    for answer in alone:
        for result in answer["results"]:
            result["score"] = pytest.approx(result["score"], abs=1e-4)
    assert support.read_answers("shared.jsonl") == alone


@pytest.mark.torch
@pytest.mark.parametrize(
    ("source", "backend"), [("--index=index", "jax"), ("--regex=Oslo|Lima|Rome --max_length=4", "torch")]
)
def test_a_real_model_chooses_from_a_list(cli, source, backend):
    pytest.importorskip("torch")
    import transformers

    Path("cities.txt").write_text("Lima\nOslo\nRome\n")
    cli(f"build --catalog=cities.txt --tokenizer={support.hub_model(SMOLLM)} --output=index")
    messages = [{"role": "user", "content": "Which city is the capital of Italy?"}]
    write_lines("in.jsonl", [{"messages": messages}])
    files = "--requests=in.jsonl --output=out.jsonl"
    cli(f"decode {source} {files} --checkpoint={SMOLLM} --backend={backend} --beam_size=3")
    (answer,) = support.read_answers("out.jsonl")
    texts = [result["text"] for result in answer["results"]]
    assert texts[0] == "Rome" and set(texts) <= {"Oslo", "Lima", "Rome"}

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    tokens = [*answer["results"][0]["tokens"], tokenizer.eos_token_id]
    logits = checkpoints.logits_after(checkpoints.load_torch(SMOLLM), prompt, [tokens])[0]
    score = sum(reference.log_softmax(logits[place])[token] for place, token in enumerate(tokens))
    assert answer["results"][0]["score"] == pytest.approx(score, abs=1e-3)
