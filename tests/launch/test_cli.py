"""The command line, in this process."""

import json

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist.launch import _cli, _transformer
from tests import reference, support

IDS = support.catalog("skewed", 3, 40, 300)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder with an index and requests, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    sd.build_index(IDS, 40).save("index")
    support.write_requests("in.jsonl", [[3, 17], [1, 2, 3, 4, 5]])

    def run(line, fails=False):
        status = _cli.run(line.split())
        printed = capsys.readouterr()
        assert bool(status) == fails, printed.err
        if fails:
            assert printed.err.splitlines()[-1].startswith("static-dist: ") and "Traceback" not in printed.err
        return printed.out + printed.err

    return run


def out_of_disk(_):
    raise OSError(28, "No space left on device")


DECODE = "decode --index=index --requests=in.jsonl --output=out.jsonl"


def test_help_lists_each_commands_flags(cli):
    for command, flag in [
        ("demo", "config"),
        ("build", "catalog"),
        ("inspect", "index"),
        ("plan", "compile"),
    ]:
        assert command in cli("--help") and f"--{flag}" in cli(f"{command} --help")
    assert "--beam_size" in cli("decode --help")


def test_a_real_catalog_on_eight_shards(cli):
    path = support.shared_file("data/catalogs/beauty_rqvae.json")
    catalog = json.loads(path.read_text())
    assert "12,101 items, 12,101 distinct" in cli(f"build --catalog={path} --output=index")
    assert "untrained" in cli(f"{DECODE} --config=cpu-8")
    for answer in support.read_answers("out.jsonl"):
        assert len(answer["results"]) == 20
        assert all([catalog[item] for item in r["items"]] == [r["tokens"]] for r in answer["results"])


def test_the_bundled_model_with_padding_and_a_cache_equals_each_prompt_alone_without(cli):
    cli(f"{DECODE} --config=cpu-2x4 --mesh_index=2 --beam_size=3")
    model = _transformer.make_model(3, 40)
    prefill = jax.jit(lambda *inputs: model.prefill(model.params, *inputs)[0][0])
    for prompt, answer in zip([[3, 17], [1, 2, 3, 4, 5]], support.read_answers("out.jsonl"), strict=True):

        def logits_after(prefix, prompt=prompt):
            tokens = np.array([[*prompt, *prefix, *[7] * 8][:8]], np.int32)
            return np.asarray(prefill(tokens, np.array([len(prompt) + len(prefix)], np.int32)))

        tokens, scores = zip(*reference.beam_search(IDS, logits_after, 3), strict=True)
        assert [tuple(r["tokens"]) for r in answer["results"]] == list(tokens)
        assert [r["score"] for r in answer["results"]] == pytest.approx(scores, abs=1e-4)
        assert [r["items"] for r in answer["results"]] == [reference.items_by_id(IDS)[t] for t in tokens]


def test_many_files_make_one_index_and_inspect_describes_it(cli):
    for number, part in enumerate(np.array_split(IDS, 3)):
        np.save(f"part-{number}.npy", part)
    cli("build --catalog=part-*.npy --output=built --vocab_size=40")
    assert sd.load_index("built")._digest == sd.load_index("index")._digest
    report = cli("inspect --index=built")
    assert f"{len(reference.items_by_id(IDS))} distinct" in report and "verified" in report


def test_plan(cli):
    report = cli("plan --items=1e9 --config=tpu-v5e-16 --memory_budget=1GB")
    assert "9.8 bytes an item" in report and "fewest shards    10," in report
    assert "exchanged        nothing" in cli("plan --index=index")


def test_rules_updates_and_compaction_reach_the_answers(cli, tmp_path):
    files = {
        "shop.csv": "item,sid,stock,age\n007,1 2,5,1\n8,1 2,5,30\n9,3 4,0,1\n10,5 6,2,2\n11,7 7,1,1\n",
        "new.csv": "item,sid,age\n12,0 1,3\n8,6 6,40\n",
        "gone.txt": "11\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "Kept 4 of 5 rows" in cli(
        "build --catalog=shop.csv --output=index --where=stock>0 --subset=fresh=age<7"
    )
    assert "1 items removed and 2 added" in cli("update --index=index --add=new.csv --remove=gone.txt")
    assert "'11' is not in the index" in cli("update --index=index --remove=gone.txt", fails=True)
    report = cli("inspect --index=index")
    assert "fresh: 3 items where age<7" in report and "2 added, 2 removed" in report
    rules = [{}, {"subset": "fresh"}, {"exclude": [10, "007"]}, {"subset": "fresh", "exclude": ["12", "x"]}]
    (tmp_path / "in.jsonl").write_text(
        "\n".join(json.dumps({"id": 0, "prompt": []} | rule) for rule in rules)
    )
    for _ in range(2):
        cli(
            f"{DECODE} --model=tests.launch.models:toy --config=cpu-2x4 --mesh_data=1 --mesh_index=3 --batch_size=3"
        )
        items = [{i for r in a["results"] for i in r["items"]} for a in support.read_answers("out.jsonl")]
        assert items == [{"007", "8", "10", "12"}, {"007", "10", "12"}, {"8", "12"}, {"007", "10"}]
        assert "4 items" in cli("compact --index=index")
    assert "pending" not in cli("inspect --index=index")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"id": 1, "prompt": [], "subset": "jp"}', "unknown subset 'jp'"),
        ('{"id": 1, "prompt": [], "exclude": 5}', "exclude must be a list"),
        ('{"id": 1, "prompt": [], "exclude": [1.5]}', "item id 1.5"),
        ('{"id": 1, "prompt": [1,', "not a JSON object"),
        ("[1]", "expected {"),
        ('{"id": 1}', "'prompt' is missing"),
        ('{"id": 1, "promt": []}', "unknown key 'promt'"),
        ('{"id": 1, "prompt": [1], "prompt": [2]}', "there twice"),
        ('{"id": null, "prompt": []}', "id must be a string or an integer"),
        ('{"id": 1, "prompt": "1 2"}', "prompt must be a list"),
        ('{"id": 1, "prompt": [1.5]}', "1.5 is not an integer"),
        ('{"id": 1, "prompt": [256]}', "256 is outside the model's 256 tokens"),
    ],
)
def test_a_malformed_request_is_named_before_any_work(cli, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text(f'\ufeff{{"id": 0, "prompt": []}}\r\n\r\n{line}\n')
    report = cli(DECODE, fails=True)
    assert "in.jsonl, line 3: " in report and message in report
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frob", "unknown command"),
        ("build --output=x", "missing --catalog"),
        ("build --catalog=nothing*.npy --output=index", "no catalog file matches"),
        ("build --catalog=bad.json --output=index", "bad.json, item 'b': token -1 is negative"),
        ("inspect --index=nowhere", "there is no index at nowhere"),
        ("plan --items=10 --compile", "needs a TPU config"),
        (f"{DECODE} --beam=3", "Did you mean: beam_size"),
        (f"{DECODE} --beam_size=1,2", "one for each of the 3 levels"),
        (f"{DECODE} --beam_size=100000", "from 1 to 65,536"),
        (f"{DECODE} --config=cpu-9", "not one of the bundled configs"),
        (f"{DECODE} --config=cpu-8 --mesh_data=2", "needs 16 cpu devices"),
        (f"{DECODE} --output=in.jsonl", "would overwrite"),
        (f"{DECODE} --model=absent:make", "No module named 'absent'"),
        (f"{DECODE} --model=tests.launch.models:wrong_shape", "step's logits must have the shape"),
        (f"{DECODE} --config=cpu-8 --local_processes=3", "cannot share the config's 8 devices"),
        (f"{DECODE} --process_id=0", "go together"),
    ],
)
def test_one_clear_message(cli, tmp_path, line, message):
    (tmp_path / "bad.json").write_text('{"a": [1, 2], "b": [-1, 2]}')
    assert message in cli(line, fails=True)
    assert sd.load_index("index").num_items == len(IDS) and not list(tmp_path.glob("out*"))


def test_an_interrupted_decode_resumes_only_as_the_same_job(cli, tmp_path, monkeypatch):
    support.write_requests("in.jsonl", [[number] for number in range(7)])
    command = f"{DECODE} --model=tests.launch.models:toy --batch_size=2"
    cli(command)
    whole = (tmp_path / "out.jsonl").read_text()
    with monkeypatch.context() as patch:
        patch.setattr("static_dist.launch._answers.AnswerFile.finish", out_of_disk)
        cli(command, fails=True)
    torn = "".join(whole.splitlines(keepends=True)[:4])[:-9]
    (tmp_path / "out.jsonl.partial").write_text(torn)
    assert "differs in its options" in cli(f"{command} --beam_size=3", fails=True)
    assert "Resuming after 3 answers" in cli(command)
    assert (tmp_path / "out.jsonl").read_text() == whole
