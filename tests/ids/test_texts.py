"""Vectors from text: what the embedder is given, how often, and that it is the model's own library."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import static_dist as sd
from static_dist._ids import _embedder, _maker
from tests import support
from tests.ids.shop import ids_by_item, plain_codes


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def embedded(monkeypatch):
    """The texts that a stand-in for the library's model has been given. Its files are in the folder `model`."""
    texts = []

    class Model:
        def encode(self, batch, show_progress_bar):
            if "fails" in batch:
                raise KeyboardInterrupt
            texts.extend(batch)
            return [np.random.default_rng(zlib.crc32(text.encode())).standard_normal(4) for text in batch]

    monkeypatch.setattr(_embedder.Embedder, "_model", property(lambda self: self._files and Model()))
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    return texts


def build(titles, embedder="model", **options):
    Path("items.csv").write_text(
        "item,title\n" + "".join(f"{item},{title}\n" for item, title in titles.items())
    )
    catalog = sd.read_catalog("items.csv", embed="title", embedder=embedder)
    return sd.build_index_on_disk(catalog, "index", **options)


RECORDS = [
    {"item": "a", "title": "Comb, wooden", "categories": ["Hair", "", "Combs & Brushes"]},
    {"item": "b", "title": None, "categories": ["Café's"]},
    {"item": "c", "title": "[NEW] Soap", "categories": []},
]
AS_CSV = """item,title,categories
a,"Comb, wooden","['Hair' '' 'Combs & Brushes']"
b, ,"[""Caf\\u00e9's""]"
c,[NEW] Soap,[]
"""


@pytest.mark.parametrize("name", ["items.parquet", "items.csv", "items.jsonl"])
def test_columns_and_lists_are_joined_alike_in_every_format(name, embedded):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "items.parquet")
    Path("items.csv").write_text(AS_CSV)
    Path("items.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))
    index = sd.build_index(sd.read_catalog(name, embed=["title", "categories"], embedder="model"))
    assert embedded == ["Café's", "Comb, wooden, Hair, Combs & Brushes", "[NEW] Soap"]
    Path("new.jsonl").write_text('{"item": "d", "title": "Mop"}\n')
    assert len(index.update(add=sd.read_catalog("new.jsonl", like=index))) == 4 and embedded[3:] == ["Mop"]


def test_only_new_items_are_embedded_and_only_once(embedded, monkeypatch):
    monkeypatch.setattr(_maker, "_TEXTS_AT_ONCE", 10)
    titles = {item: f"title {item}" for item in range(20)}
    with pytest.raises(KeyboardInterrupt):
        build(titles | {20: "fails"})
    first = ids_by_item(build(titles), titles)
    assert sorted(embedded) == sorted(titles.values()) and not Path("index/.build").exists()
    index = build(titles | {3: "changed", 20: "new"}, embedder=None)
    index = index.update(add=["changed again", "newer"], item_ids=[3, 21])
    assert embedded[20:] == ["new", "newer"] and ids_by_item(index, titles) == first
    assert index.ids_of(21)[0][:3] == plain_codes(sd.embed_texts(["newer"], "model")[0], index.codebooks)


@pytest.mark.slow
def test_an_embedder_is_known_by_its_files(embedded):
    build({1: "comb"})
    shutil.copytree("model", "moved")
    Path("model/config.json").write_text('{"other": 1}')
    with pytest.raises(ValueError, match="differs from the one that made the index's IDs"):
        sd.update_index("index", add=["soap"], item_ids=[2])
    assert build({1: "comb", 2: "soap"}, "moved").reading.embedder == str(Path("moved").absolute())
    with pytest.raises(ValueError, match="differs from the one"):
        build({1: "comb"}, "model")
    assert len(build({1: "comb"}, "model", refit=True)) == 1


def test_a_row_without_text_and_a_missing_column():
    Path("items.csv").write_text("item,title,brand\n1,comb,\n2, ,\n")
    with pytest.raises(ValueError, match="line 3: has no text"):
        sd.read_catalog("items.csv", embed=["title", "brand"])
    with pytest.raises(ValueError, match="no column 'name'"):
        sd.read_catalog("items.csv", embed=["title", "name"])


@pytest.mark.torch
def test_vectors_are_those_of_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    name = support.hub_model(_embedder.DEFAULT_EMBEDDER)
    texts = [
        f"{colour} {thing}" for colour in ("red", "blue", "Grün") for thing in ("soap", "comb " * 300, "mop")
    ]
    texts = [text.strip() for text in texts] * 2
    expected = library.SentenceTransformer(name).encode(texts)
    np.testing.assert_allclose(sd.embed_texts(texts), expected, atol=1e-5)
    index = build(dict(enumerate(texts)), embedder=None)
    repository, commit = index.reading.embedder.split("@")
    assert (repository, len(commit)) == (name, 40)
    np.testing.assert_allclose(index.codebooks, sd.build_index(expected, levels=3).codebooks, atol=1e-4)
    assert index.update(add=["red soap"], item_ids=[99]).ids_of(99)[0][:3] == index.ids_of(0)[0][:3]


@pytest.mark.torch
def test_an_embedders_own_code_is_not_run():
    pytest.importorskip("sentence_transformers")
    Path("model").mkdir()
    Path("model/own.py").write_text("open('ran', 'w')\nclass Module: pass\n")
    Path("model/modules.json").write_text('[{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]')
    with pytest.raises(ValueError, match="no code of its own is run"):
        sd.embed_texts(["comb"], "model")
    assert not Path("ran").exists()
