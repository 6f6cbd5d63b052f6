"""`static-dist train`, on users who each take five items in a row from a ring."""

import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist._training import _folder, _schedule, _trainer
from static_dist.launch import _cli
from static_dist.retrieval import Retriever, evaluate
from tests import support

ITEMS = 36
NAMES = [f"i{item}" for item in range(ITEMS)]
TRAIN = "train --index=index --interactions=events.csv --output=model --nodetect_cluster"


def write_events(name="events.csv", step=1):
    rows = [f"u{user},i{(user + step * at) % ITEMS},{at}\n" for user in range(200) for at in range(5)]
    Path(name).write_text("user,item,time\n" + "".join(rows) + "u0,gone,9\n")


def from_vectors(seed=0):
    return sd.build_index(np.random.default_rng(seed).normal(size=(ITEMS, 8)), 16, levels=1, item_ids=NAMES)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_schedule, "_FEWEST_STEPS", 160)
    monkeypatch.setattr(_schedule, "_EPOCHS", 1)
    monkeypatch.setattr(_schedule, "_ROWS", 8)
    monkeypatch.setattr(
        "static_dist.launch.commands._train._MALLOC_SETTINGS", {}
    )  # other tests share the process
    from_vectors().save("index")
    write_events()

    def run(line, fails=False):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # optax needs these
            status = _cli.run(shlex.split(line))
        printed = capfd.readouterr()
        assert bool(status) == fails, printed.err
        return printed.out + printed.err

    return run


def share_right(model="model", step=1):
    requests = [
        {"history": [NAMES[item], NAMES[(item + step) % ITEMS]], "target": NAMES[(item + 2 * step) % ITEMS]}
        for item in range(ITEMS)
    ]
    report = evaluate(Retriever("index", checkpoint=model, batch_size=32), requests, k=1, search_error=False)
    return report["metrics"]["recall@1"]["mean"]


@pytest.mark.slow
def test_it_learns_goes_on_and_does_no_work_twice(cli):
    printed = cli(f"{TRAIN} --test_requests=test.jsonl")
    assert "1,000 interactions of 200 users" in printed and "Left out 1 whose" in printed
    assert "Recall@10 is 1.0000" in printed and share_right() > 0.9
    assert support.read_answers("test.jsonl")[1] == {"id": "u1", "history": NAMES[1:5], "target": "i5"}
    assert not Path("model/unfinished").exists()

    sd.update_index("index", remove=["i0"])
    assert "already" in cli(f"{TRAIN} --test_requests=test.jsonl")
    from_vectors().save("index")
    write_events(step=7)
    cli(f"{TRAIN} --checkpoint=model")
    assert share_right(step=7) > 0.9

    from_vectors(seed=1).save("index")
    assert "other codebooks" in cli(f"{TRAIN} --checkpoint=model", fails=True)
    with pytest.raises(ValueError, match="other codebooks"):
        Retriever("index", checkpoint="model")


@pytest.mark.slow
def test_held_out_items_change_no_weight(cli):
    cli(f"{TRAIN} --test_requests=test.jsonl")
    events = Path("events.csv").read_text().splitlines()
    changed = [f"{line.split(',')[0]},i0,4" if line.endswith(",4") else line for line in events]
    Path("events.csv").write_text("\n".join(changed))
    cli(f"{TRAIN} --test_requests=test.jsonl --output=other")
    assert Path("model/model.safetensors").read_bytes() == Path("other/model.safetensors").read_bytes()


@pytest.mark.slow
def test_it_resumes_on_another_mesh_with_an_index_of_bare_numbers(cli, monkeypatch):
    sd.build_index([[item % 12, item // 12] for item in range(ITEMS)], item_ids=NAMES).save("index")
    save_state = _folder.Output.save_state

    def save_and_stop(output, arrays):
        save_state(output, arrays)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_trainer, "_SECONDS_BETWEEN_SAVES", 0)
        patch.setattr(_folder.Output, "save_state", save_and_stop)
        assert "interrupted" in cli(TRAIN, fails=True)
        assert "Resuming" not in cli(f"{TRAIN} --seed=1", fails=True)
    printed = cli(f"{TRAIN} --config=cpu-2x4")
    assert "Resuming at" in printed and "on 8 simulated" in printed
    assert json.loads(Path("model/training.json").read_text())["steps"] in (160, 161) and share_right() > 0.9


@pytest.mark.slow
def test_two_processes(cli, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(support.ROOT))
    printed = cli(f"{TRAIN} --local_processes=2 --mesh_data=2 --minutes=0.1")
    assert printed.count("Trained model") == printed.count("Recall@10") == 1
    assert "2 data × 1 index" in printed and json.loads(Path("model/training.json").read_text())["steps"] > 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output=index", "new or empty folder"),
        ("--test_requests=events.csv", "would overwrite --interactions"),
        ("--test_requests=index/manifest.json", "outside --index"),
        ("--minutes=0", "above 0"),
        ("--user_column=item --time_column=item --time_format=%Y", "is not a date"),
        ("--item_column=user", "none of the interactions' items"),
        ("--checkpoint=index", "only from a model that it made"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, flags, cause):
    assert cause in cli(f"{TRAIN} {flags}", fails=True)
    assert not Path("model").exists()
