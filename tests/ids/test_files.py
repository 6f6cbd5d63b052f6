"""Vectors in files, through the commands: formats, conditions, updates and nightly rebuilds."""

import csv
import json
import subprocess
import sys

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import static_dist as sd
from static_dist.launch import _cli
from static_dist.retrieval import Retriever
from tests import checkpoints
from tests.ids.shop import clustered, ids_by_item, plain_codes, write
from tests.support import slow

VECTORS = clustered(60)
ITEMS = [f"i{number}" for number in range(60)]
BUILD = ["build", "--catalog=items.parquet", "--embedding_column=vector", "--output=index"]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments):
    assert _cli.run(list(arguments)) == 0
    return sd.load_index("index")


def save(form, vectors):
    """`vectors` are lists, or None."""
    items = ITEMS[: len(vectors)]
    cells = {
        "json.csv": json.dumps,
        "bare.tsv": json.dumps,
        "numpy.csv": lambda row: str(np.array(row)).replace(" ", "\n", 1),
    }
    if form == "fixed.parquet":
        column = pyarrow.array(vectors, pyarrow.list_(pyarrow.float32(), 6))
        pyarrow.parquet.write_table(pyarrow.table({"item": items, "vector": column}), form)
    elif form == "lists.parquet":
        pyarrow.parquet.write_table(pyarrow.table({"item": items, "vector": vectors}), form)
    with open(form, "a", newline="") as file:
        if form == "lines.jsonl":
            file.writelines(
                json.dumps({"item": i, "vector": v}) + "\n" for i, v in zip(items, vectors, strict=True)
            )
        elif form == "map.json":
            json.dump({item: {"vector": row} for item, row in zip(items, vectors, strict=True)}, file)
        elif form in cells:
            rows = ([item, row and cells[form](row)] for item, row in zip(items, vectors, strict=True))
            csv.writer(file, delimiter="\t" if form.endswith("tsv") else ",").writerows(
                [["item", "vector"], *rows]
            )
    return form


@pytest.mark.parametrize(
    "form",
    ["fixed.parquet", "json.csv", *slow("lists.parquet", "lines.jsonl", "map.json", "numpy.csv", "bare.tsv")],
)
def test_every_format_gives_the_ids_of_the_same_vectors_in_memory(form):
    vectors = (VECTORS * 8).round() / 8  # which print exactly
    index = sd.build_index(sd.read_catalog(save(form, vectors.tolist()), embedding_column="vector"))
    expected = sd.build_index(vectors, levels=3, item_ids=ITEMS)
    assert ids_by_item(index, ITEMS) == ids_by_item(expected, ITEMS)


@pytest.mark.parametrize(
    ("form", "place"),
    [
        ("lists.parquet", "row 2"),
        *[
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("lines.jsonl", "line 3"), ("json.csv", "line 4")]
        ],
    ],
)
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (None, "has no vector"),
        ([1.5], "has a vector of 1"),
        ([1.5, np.nan], "entry 1"),
        ([None, 1.5], "entry 0"),
    ],
)
def test_a_bad_vector_stops_the_build_at_its_row(form, place, bad, cause):
    with pytest.raises(ValueError, match=f"{form}, {place}: {cause}"):
        sd.read_catalog(save(form, [[0.5, 1.0], [1.0, 2.0], bad, [3.0, 1.0]]), embedding_column="vector")


def test_a_life_of_updates_and_rebuilds(capsys):
    write("items.parquet", ITEMS[:40], VECTORS[:40], stock=[0, *[1] * 39])
    build = [*BUILD, "--fields=stock", "--where=stock > 0", "--subset=few=stock < 2"]
    index = run(*build, "--levels=2", "--vocab_size=16")
    assert "Level 1: error 0." in capsys.readouterr().out
    first = ids_by_item(index, ITEMS[:40])
    assert index.ids_of("i0") == [] and first["i0"][:2] == plain_codes(VECTORS[0], index.codebooks)

    write("new.parquet", ["i1", "twin", "late"], VECTORS[[50, 2, 3]], stock=[5, 1, 0])
    index = run("update", "--index=index", "--add=new.parquet")
    assert index.ids_of("i1") == [first["i1"]] and index.ids_of("late") == []
    ever = first | ids_by_item(index, ["twin", "late"])
    assert ever["twin"][:2] == first["i2"][:2] and ever["late"][:2] == first["i3"][:2]

    # Most items are missing for a night, and newcomers have their vectors.
    write("items.parquet", ITEMS[30:], VECTORS[[*range(30, 40), *range(20)]], stock=[1] * 30)
    ever |= ids_by_item(run(*build), ITEMS[40:])
    write("items.parquet", list(ever)[::-1], clustered(len(ever), seed=3), stock=[1] * len(ever))
    index = run(*build)
    assert {item: index.ids_of(item) for item in ever} == {item: [one_id] for item, one_id in ever.items()}
    assert len(index) == len(ever) and index.summary(verify=True).subset_sizes == {"few": len(ever)}


@pytest.mark.slow
def test_a_rebuild_elsewhere_and_a_refit():
    write("items.parquet", ITEMS[:40], VECTORS[:40])
    first = ids_by_item(run(*BUILD), ITEMS[:40])
    write("items.parquet", ITEMS, VECTORS)
    run(*BUILD, "--output=other", "--ids_from=index")
    assert ids_by_item(sd.load_index("other"), ITEMS[:40]) == first
    index = run(*BUILD, "--refit", "--levels=2")
    assert ids_by_item(index, ITEMS) == ids_by_item(sd.build_index(VECTORS, levels=2, item_ids=ITEMS), ITEMS)


@pytest.mark.slow
def test_fields_from_a_second_table_and_rows_without_item_ids():
    write("items.parquet", ITEMS, [*VECTORS[:59], []])
    with open("meta.csv", "w") as file:
        file.writelines(["item,price\n", *(f"i{number},{number}\n" for number in range(60))])
    index = run(*BUILD, "--fields_from=meta.csv", "--fields=price", "--where=price < 58")
    assert index.fields == {"price": "BIGINT"} and index.num_items == 58
    assert index.history_ids(["i58"])[0] and index.history_ids(["i59"]) == [None]
    assert (
        run("update", "--index=index", "--remove=" + save("json.csv", VECTORS[:2].tolist())).num_items == 56
    )

    write("items.parquet", ITEMS, VECTORS)
    run(*BUILD, "--item_column=", "--refit")
    index = run("update", "--index=index", "--add=items.parquet")
    assert len(index) == 120 and index.ids_of(60)[0][:3] == index.ids_of(0)[0][:3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([*BUILD, "--levels=4"], "made with levels=3"),
        ([*BUILD, "--vocab_size=64"], "made with vocab_size=256"),
        (
            [*BUILD, "--embedding_column=short"],
            "made with embedding_column=vector, and not embedding_column=short",
        ),
        ([*BUILD, "--embedding_column=", "--embed=item"], "and not embed=item"),
        (
            [*BUILD, "--embedding_column=", "--id_columns=sid"],
            "made its own IDs, which this catalog's would replace",
        ),
        ([*BUILD, "--item_column="], "numbered by row cannot keep"),
        ([*BUILD, "--embed=item"], "only one of embedding_column and embed"),
        ([*BUILD, "--level_offsets=1"], "level_offsets is for a catalog that has IDs"),
        ([*BUILD, "--refit", "--ids_from=index"], "only one of refit and ids_from"),
        ([*BUILD, "--output=other", "--ids_from=nowhere"], "there is no index at nowhere"),
        (
            [*BUILD, "--embedding_column=", "--id_columns=sid", "--levels=2"],
            "levels is for IDs that are made",
        ),
        (
            ["update", "--index=index", "--add=items.parquet", "--id_columns=sid"],
            "id_columns is for a catalog",
        ),
        (["update", "--index=index", "--add=items.parquet", "--embedding_column=short"], "the others have 6"),
    ],
)
def test_what_would_change_ids_is_refused(flags, message, capsys):
    write("items.parquet", ITEMS, VECTORS, short=VECTORS[:, :2].tolist(), sid=[[1, 2, 3, 4]] * 60)
    before = run(*BUILD).loaded_as
    assert _cli.run(flags) != 0 and message in capsys.readouterr().err
    assert sd.load_index("index").loaded_as == before


def test_an_index_of_given_ids_makes_none():
    catalog = sd.read_catalog(write("items.parquet", ITEMS, VECTORS), embedding_column="vector")
    for index in (sd.build_index([[1]], item_ids=["a"]), sd.build_index(["<a_1>"], item_ids=["a"])):
        with pytest.raises(ValueError, match="cannot make any"):
            index.update(add=catalog)


@pytest.mark.slow
def test_processes_that_build_and_add_at_once_give_no_id_twice():
    write("items.parquet", ITEMS[:30], VECTORS[:30])
    first = ids_by_item(run(*BUILD), ITEMS[:30])
    write("items.parquet", ITEMS, VECTORS[[*range(30), *[0] * 30]])
    write("new.parquet", ["new"], VECTORS[:1])
    commands = [BUILD, BUILD, ["update", "--index=index", "--add=new.parquet"]]
    processes = [subprocess.Popen([sys.executable, "-m", "static_dist.launch", *each]) for each in commands]
    assert [process.wait() for process in processes] == [0, 0, 0]
    ever = ids_by_item(sd.load_index("index"), [*ITEMS, "new"])
    assert first.items() <= ever.items() and len(set(map(tuple, ever.values()))) == 61


@pytest.mark.slow
def test_a_model_with_every_codes_token_answers_with_an_added_item():
    checkpoints.write_with_numpy("model", np.arange(12)[:, None].repeat(4, 1))
    write("items.parquet", [*ITEMS[:20], "i0"], VECTORS[:21])
    run(*BUILD, "--vocab_size=12")
    write("new.parquet", ["new"], VECTORS[:1])
    run("update", "--index=index", "--add=new.parquet")
    answer = Retriever("index", checkpoint="model", beam_size=32).answer(history=["i0", "new"], k=32)
    assert sorted(item for result in answer["results"] for item in result["items"]) == sorted(
        [*ITEMS[:20], "new"]
    )
