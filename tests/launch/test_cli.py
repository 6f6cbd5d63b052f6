"""The command line, in this process."""

import gzip
import io
import json
import os
import pickle
import re
import subprocess
import sys
import tracemalloc
import types

import jax
import numpy as np
import pytest
from absl.flags import FlagValues

import static_dist as sd
from static_dist.launch import _cli
from static_dist.launch.cluster import _start
from static_dist.retrieval import RequestFile, untrained_model
from tests import reference, support
from tests.launch.conftest import DECODE, IDS, UNTRAINED
from tests.support import fields_of


def test_help_lists_each_commands_flags(cli):
    for command, flag in [
        ("demo", "config"),
        ("build", "catalog"),
        ("inspect", "index"),
        ("plan", "compile"),
    ]:
        assert command in cli("--help") and f"--{flag}" in cli(f"{command} --help")


@pytest.mark.parametrize("command", _cli.COMMANDS)
def test_help_has_every_flag_under_a_topic_and_a_few_main_ones_first(cli, command):
    _, main, *others = re.split(r"^(?=[A-Z].*:$)", cli(f"{command} --help"), flags=re.MULTILINE)
    assert main.startswith("Main flags:") and len(re.findall(r"^  --", main, re.MULTILINE)) <= 7
    values = FlagValues()
    _cli.COMMANDS[command].define_flags(values)
    assert sorted(re.findall(r"^  --(\w+)", "".join([main, *others]), re.MULTILINE)) == sorted(values)
    assert not any(topic.startswith("static_dist") for topic in values.flags_by_module_dict())


@pytest.mark.slow
def test_a_real_catalog_on_eight_shards(cli):
    path = support.shared_file("data/catalogs/beauty_rqvae.json")
    catalog = json.loads(path.read_text())
    assert "12,101 items, 12,101 distinct" in cli(f"build --catalog={path} --output=index")
    assert "untrained" in cli(f"{UNTRAINED} --config=cpu-8")
    for answer in support.read_answers("out.jsonl"):
        assert len(answer["results"]) == 20
        assert all([catalog[item] for item in r["items"]] == [r["tokens"]] for r in answer["results"])


def test_the_bundled_model_with_padding_and_a_cache_equals_each_prompt_alone_without(cli):
    cli(f"{UNTRAINED} --config=cpu-2x4 --mesh_index=2 --beam_size=3")
    model = untrained_model(3, 40)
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
    assert sd.load_index("built").loaded_as.digest == sd.load_index("index").loaded_as.digest
    report = cli("inspect --index=built")
    assert f"{len(reference.items_by_id(IDS))} distinct" in report and "verified" in report


def test_plan(cli):
    report = cli("plan --items=1e9 --config=tpu-v5e-16 --memory_budget=1GB")
    assert "9.8 bytes an item" in report and "fewest shards    10," in report
    assert "exchanged        nothing" in cli("plan --index=index")


def test_rules_updates_and_compaction_reach_the_answers(cli, tmp_path):
    files = {
        "shop.csv": "item,sid,stock,age\n007,1 2,5,1\n8,1 2,5,30\n9,3 4,0,1\n10,5 6,2,2\n11,7 7,1,1\n",
        "new.csv": "item,sid,stock,age\n12,0 1,1,3\n8,6 6,1,40\n",
        "gone.txt": "11\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "Kept 4 of 5 rows" in cli(
        "build --catalog=shop.csv --output=index --where=stock>0 --subset=fresh=age<7"
    )
    assert "1 items removed and 2 added" in cli("update --index=index --add=new.csv --remove=gone.txt")
    (tmp_path / "gone.txt").write_text("13\n")
    assert "'13' is not in the index" in cli("update --index=index --remove=gone.txt", fails=True)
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
        ('{"id": 1, "prompt": [], "exclude": [1.5]}', "item ids, and exclude[0] is 1.5"),
        ('{"id": 1, "prompt": [1,', "not a JSON object"),
        ("[1]", "expected {"),
        ("[", "no array around them"),
        ('{"id": 1}', "'prompt' is missing"),
        ('{"id": 1, "promt": []}', "unknown key 'promt'"),
        ('{"id": 1, "prompt": [1], "prompt": [2]}', "there twice"),
        ('{"id": null, "prompt": []}', "id must be a string or an integer"),
        ('{"id": 1, "prompt": "1 2"}', "prompt must be a list"),
        ('{"id": 1, "prompt": [1.5]}', "integers from 0 to 2**31 - 1, and prompt[0] is 1.5"),
        ('{"id": 1, "prompt": [256]}', "256 is outside the model's 256 tokens"),
        ('{"prompt": []}', "'id' is missing"),
        ('{"id": 1, "prompt": [], "exclude": ["\\ud800"]}', "half of a surrogate pair"),
        ('{"id": 1, "history": [300]}', "history"),
        ('{"id": 1, "text": "hello"}', "text needs a tokenizer"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_malformed_request_is_named_before_any_work(cli, tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text(f'\ufeff{{"id": 0, "prompt": []}}\r\n\r\n{line}\n')
    report = cli(UNTRAINED, fails=True)
    assert "in.jsonl, line 3: " in report and message in report
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frob", "unknown command"),
        (DECODE, "missing --checkpoint or --model; to try the command with random rankings"),
        (f"{DECODE} --model= --checkpoint=", "missing --checkpoint or --model"),
        ("evaluate --index=index --requests=in.jsonl", "missing --checkpoint or --model"),
        ("serve --index=index --port=0", "missing --checkpoint or --model"),
        ("build --output=x", "missing --catalog"),
        ("build --catalog=nothing*.npy --output=index", "no catalog file matches"),
        ("build --catalog=bad.json --output=index", "bad.json, item 'b': token -1 is negative"),
        ("inspect --index=nowhere", "there is no index at nowhere"),
        ("plan --items=10 --compile", "needs a TPU config"),
        (f"{UNTRAINED} --beam=3", "Did you mean: beam_size"),
        (f"{UNTRAINED} --beam_size=1,2", "one for each of the 3 levels"),
        (f"{UNTRAINED} --beam_size=100000", "from 1 to 65,536"),
        (f"{UNTRAINED} --config=cpu-9", "not one of the bundled configs"),
        (f"{UNTRAINED} --config=cpu-8 --mesh_data=2", "needs 16 cpu devices"),
        (f"{UNTRAINED} --output=in.jsonl", "would overwrite"),
        (f"{DECODE} --model=absent:make", "No module named 'absent'"),
        (f"{DECODE} --model=tests.launch.models:wrong_shape", "step's logits must have the shape"),
        (f"{UNTRAINED} --config=cpu-8 --local_processes=3", "cannot share the config's 8 devices"),
        (f"{UNTRAINED} --process_id=0", "go together"),
        (f"{UNTRAINED} --beam_size=wide", "--beam_size must be an integer"),
        (f"{DECODE} --model=tests.launch.models:not_a_model", "static_dist.launch.Model, not dict"),
        (f"{DECODE} --model=a:b --checkpoint=c", "only one of --checkpoint and --model"),
        (f"{UNTRAINED} --backend=torch", "backend applies to a checkpoint"),
        (
            f"{DECODE} --checkpoint=c --backend=torch --config=cpu-8 --local_processes=2",
            "--backend=torch runs in one process",
        ),
        (f"{UNTRAINED} --reasoning_budget=4", "go together"),
        ("decode --regex=a --requests=in.jsonl --output=out", "needs --tokenizer or --checkpoint"),
    ],
)
def test_one_clear_message(cli, tmp_path, line, message):
    (tmp_path / "bad.json").write_text('{"a": [1, 2], "b": [-1, 2]}')
    assert message in cli(line, fails=True)
    assert sd.load_index("index").num_items == len(IDS) and not list(tmp_path.glob("out*"))


def test_exclusions_that_the_devices_have_no_room_for_are_refused_with_their_line(cli, tmp_path):
    count = 4097
    rows = np.arange(2 * count)
    # Each excluded item has two IDs, and each of those shares its parent with an item that stays.
    ids = np.concatenate([np.column_stack([rows // 128, rows % 128, rows * 0 + last]) for last in (0, 1)])
    sd.build_index(ids, item_ids=np.concatenate([rows // 2, count + rows])).save("index")
    requests = [{"id": number, "prompt": []} for number in range(50)]
    requests.append({"id": 50, "prompt": [], "exclude": list(range(count))})
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, requests)))
    report = cli(UNTRAINED, fails=True)
    assert "in.jsonl, line 51: " in report and "8,192" in report
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PAR1\x15\x04\x15\xff", "in.jsonl is a Parquet file, but requests must be plain JSON Lines"),
        (b"PK\x03\x04\x14", "is a zip archive, as .xlsx"),
        (gzip.compress(b"{}"), "is compressed"),
        (pickle.dumps([{}]), "is a pickle"),
        (b"\x01\x02\x00\xc3", "is a binary file"),
        ('{"id": 1}'.encode("utf-16"), "is text in UTF-16"),
        ('{"id": 1}'.encode("utf-16-be"), "is text in UTF-16"),
        (b'\n{"id": "caf\xe9"}', "line 2: column 12 is not UTF-8 text"),
        (b"id,history\n1,a\n", "it begins with 'id,history'; requests are JSON Lines"),
        (b'{\n  "id": 1\n}', "write each request on one line"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_requests_in_another_format_get_the_real_cause(cli, tmp_path, content, message):
    (tmp_path / "in.jsonl").write_bytes(content)
    assert message in cli(UNTRAINED, fails=True)


def test_joined_files_of_requests_come_whole_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, '{"id": "é", "prompt": [1]}\r\n'.encode("utf-8-sig") * 2)
    os.close(writer)
    assert [request.id for request in RequestFile.read(f"/dev/fd/{reader}", None).requests] == ["é", "é"]
    os.close(reader)


def test_a_huge_line_is_refused_without_being_read(cli, tmp_path):
    with (tmp_path / "in.jsonl").open("a") as file:
        file.write('{"id": 1, "prompt": [')
        file.truncate(200_000_000)
    tracemalloc.start()
    report = cli(UNTRAINED, fails=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert "line 3: a line holds one request, of at most 16,777,216 characters" in report
    assert peak < 60_000_000


@pytest.mark.parametrize("line", ["inspect --index=index", "--help", "plan --items=1000"])
def test_a_closed_pipe_is_silent(cli, monkeypatch, line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", closed)
        patch.setattr(sys, "stderr", errors := io.StringIO())
        assert _cli.run(line.split()) == 141
    assert errors.getvalue() == ""


@pytest.mark.slow
def test_a_closed_pipe_is_silent_at_exit_too(cli):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "static_dist.launch", "inspect", f"--index={os.path.abspath('index')}"]
    ended = subprocess.run(command, cwd=support.ROOT, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("own", "flags", "expected"),
    [
        (None, [], "static-dist/jax"),
        ("mine", [], "mine"),
        ("mine", ["--compilation_cache=asked"], "asked"),
        (None, ["--compilation_cache="], None),
    ],
)
def test_where_compiled_programs_are_kept(tmp_path, monkeypatch, own, flags, expected):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"jax_compilation_cache_dir": own, "jax_enable_compilation_cache": True}
    config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(_start, "jax", types.SimpleNamespace(config=config))
    _cli.run(["decode", *flags])
    folder = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    assert (os.path.relpath(folder) if folder else None) == expected


@pytest.mark.slow
def test_a_second_start_compiles_nothing(cli, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(support.ROOT)}
    command = [sys.executable, "-m", "static_dist.launch", *DECODE.split(), "--model=tests.launch.models:toy"]
    kept = []
    for _ in range(2):
        subprocess.run(command, env=environment, check=True)
        kept.append({file.name: file.stat().st_mtime_ns for file in tmp_path.glob("static-dist/jax/*-cache")})
    assert kept[0] and kept[0] == kept[1]


@pytest.fixture
def shop(cli, tmp_path):
    """An index with fields and subsets, and a way to update it from a file with this content."""
    (tmp_path / "shop.csv").write_text(
        "sku,sid,price,stock,tags,region\n007,1 1,5.5,2,a|b,eu\n008,1 2,30,0,,us\n009,2 2,,1,b,eu\n"
    )
    printed = cli(
        "build --catalog=shop.csv --output=shop --fields=price,stock --field=\"tags=string_split(tags, '|')\" "
        "--subset='deal=price < 10 AND stock > 0' --subset=\"eu=region = 'eu'\""
    )
    assert "Field price: DOUBLE, missing in 1 rows." in printed

    def update(content, flags="--set=new.csv", fails=False):
        (tmp_path / "new.csv").write_text(content)
        return cli(f"update --index=shop {flags}", fails=fails)

    return update


def test_fields_and_subsets_change_from_a_file(cli, shop):
    assert "Set price for 2 items, 1" in shop("SKU,price,\n009,9,\n007,,\n", "--set=new.csv --empty=clear")
    shop("sku,tags,region\n008,c|d,eu\n")
    index = sd.load_index("shop")
    assert fields_of(index, ["007", "008", "009"], ["price", "tags"]) == [
        {"price": None, "tags": ["a", "b"]},
        {"price": 30, "tags": ["c", "d"]},
        {"price": 9, "tags": ["b"]},
    ]
    assert index.contents.items(np.array([[1, 1], [2, 2]]), subset_bits=[1]) == [[], ["009"]]
    printed = cli("inspect --index=shop")
    assert "tags: VARCHAR[] from string_split(tags, '|')" in printed and "eu: 3 items" in printed
    assert "0 added, 0 removed, 3 with new subsets, 3 new values of fields" in printed


@pytest.mark.slow
def test_a_file_that_cannot_be_applied_changes_nothing(cli, shop, tmp_path):
    digest = sd.load_index("shop").loaded_as.digest
    for content, message in [
        (
            "sku,price,stok\n007,1,1\n",
            "the column stok is no field of the index, which has price, stock, tags",
        ),
        ("sku,sid\n007,2 2\n", "none of its columns is a field"),
        ("sku,price\n007,1\n010,2\n", "the item '010' is not in the index"),
        ("sku,price\n007,1\n008,n/a\n", "line 3: 'n/a' in the column price does not fit"),
        ("sku,price\n007,1\n007,2\n", "line 3: gives the item '007' another value of price"),
    ]:
        assert message in shop(content, fails=True)
    assert "unknown subset 'us'" in shop("007\n", "--join=us=new.csv", fails=True)
    assert "unknown field 'cost'" in shop("sku,cost\n007,1\n", "--set=new.csv --fields=cost", fails=True)
    shop("sku,price\n")
    shop("")
    assert sd.load_index("shop").loaded_as.digest == digest
    shop("sku,cost,stock,note\n008,1,5,x\n", "--set=new.csv --field=price=cost")
    assert fields_of(sd.load_index("shop"), ["008"], ["price", "stock"]) == [{"price": 1, "stock": 0}]
    assert sd.load_index("shop").summary().subset_sizes == {"deal": 1, "eu": 2}


@pytest.mark.slow
def test_a_subset_is_not_left_out_of_date(cli, tmp_path):
    (tmp_path / "a.csv").write_text("item,sid,price,stock\na,1 1,5,1\nb,2 2,20,1\n")
    cli("build --catalog=a.csv --output=index --fields=price --subset='deal=price < 10 AND stock > 0'")
    for name, content in [("price", "item,price\nb,1\n"), ("stock", "item,stock\na,0\n"), ("none", "")]:
        (tmp_path / f"{name}.csv").write_text(content)
    assert "in or out of the subset deal" in cli("update --index=index --set=price.csv", fails=True)
    assert "also needs the column price" in cli("update --index=index --set=stock.csv", fails=True)
    (tmp_path / "both.csv").write_text("item,price,stock\na,5,1\n")
    assert "separate updates" in cli("update --index=index --set=both.csv --set=price.csv", fails=True)
    cli("update --index=index --set=price.csv --join=deal=none.csv")
    assert sd.load_index("index").summary().subset_sizes == {"deal": 1}
    cli("update --index=index --leave=deal=stock.csv")
    assert sd.load_index("index").summary().subset_sizes == {"deal": 0}
