"""IDs that a tokenizer makes, and strings in memory."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import static_dist as sd
from static_dist._catalog import read_item_ids, read_strings
from tests import support
from tests.catalog.helpers import index_of, rows, rows_of, short

CODES = ["<a_10>", "<a_2>", "<b_1>", "<b_7>"]


@pytest.fixture
def encode(tokenizer_file):
    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    return lambda text: library.encode(text).ids


@pytest.fixture
def save(tmp_path):
    def save(library):
        library.save(path := str(tmp_path / "tokenizer.json"))
        return path

    return save


@pytest.mark.parametrize(
    ("name", "text", "options", "wanted"),
    [
        ("a.txt", "B0AAA00002 wide comb\n", {"item_first": True}, {"B0AAA00002": "wide comb"}),
        (
            "a.txt",
            "B0AAA00002 wide comb\n",
            {"item_first": False},
            {"B0AAA00002 wide comb": "B0AAA00002 wide comb"},
        ),
        ("a.txt", "10 Downing St\n221B Baker St\n", {}, {n: n for n in ("10 Downing St", "221B Baker St")}),
        ("a.txt", "7 <CI1><CI2>\n", {}, {7: "<CI1><CI2>"}),
        ("a.txt", "x\tOslo, NO\ny\tLima\n", {"id_columns": "column1"}, {"x": "Oslo, NO", "y": "Lima"}),
        ("a.txt", "sku\tname\nx\tOslo\n", {"id_columns": "name"}, {"x": "Oslo"}),
        ("a.csv", "population,name\n11,Oslo\n15,Lima\n", {}, {"Oslo": "Oslo", "Lima": "Lima"}),
        ("a.csv", "pid,name\n11,Oslo\n15,Lima\n", {}, {11: "Oslo", 15: "Lima"}),
        ("a.json", '{"x": {"title": "Oslo", "size": 1}}', {}, {"x": "Oslo"}),
        ("a.json", '{"Oslo": ["x", "y"]}', {"item_first": False}, {"x": "Oslo", "y": "Oslo"}),
        ("a.json", '{"x": ["<a_2>", "<b_7>"]}', {}, {"x": "<a_2><b_7>"}),
    ],
    ids=short,
)
def test_which_part_is_the_text(write, tokenizer_file, encode, name, text, options, wanted):
    found = rows(write(name, text), tokenizer=tokenizer_file, **options)
    assert found == [(item, encode(text)) for item, text in wanted.items()]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "B0AAA00002 wide tooth comb\nB0AAA00003 nail polish\n", "may be an item id.*--item_first"),
        ("a.txt", "1 wide tooth comb\n2 nail polish\n", "may be an item id.*--item_first"),
        ("a.txt", "x\tOslo\ny\tLima\n", "have columns.*set id_columns"),
        ("a.jsonl", '{"ean": "4001", "sid": [1, 2]}', "set id_columns to the one column of text"),
        ("a.json", '{"x": [1, 2]}', "item 'x': .* leave out tokenizer"),
        ("a.json", r'["\ud800"]', "row 0: the text .* lone surrogate"),
    ],
    ids=short,
)
def test_an_item_id_is_not_tokenized(write, tokenizer_file, name, text, message):
    with pytest.raises(ValueError, match=message):
        sd.read_catalog(write(name, text), tokenizer=tokenizer_file)


@pytest.mark.parametrize("special", [False, True])
def test_token_strings_become_the_tokenizers_ids(write, tokenizer_file, save, special):
    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    (library.add_special_tokens if special else library.add_tokens)(CODES)
    path = save(library)
    wanted = [("x", [library.token_to_id("<a_2>"), library.token_to_id("<b_7>")])]
    for name, text in {
        "map.json": '{"x": ["<a_2>", "<b_7>"]}',
        "inverse.json": '{"<a_2><b_7>": ["x"]}',
        "lists.jsonl": '{"item": "x", "brand": "y", "sid": ["<a_2>", "<b_7>"]}',
        "lists.csv": "item,sid,n\nx,\"['<a_2>', '<b_7>']\",1\n",
        "lines.txt": "x <a_2><b_7>",
    }.items():
        assert rows(write(name, text), tokenizer=path) == wanted
    for entry in (["<a_2>", "<b_8>"], "<a_3><b_8>"):
        with pytest.raises(ValueError, match=r"item 'x': the tokenizer has no token '<(a_3|b_8)>'"):
            rows(write("a.json", json.dumps({"x": entry})), tokenizer=path)


def test_a_real_map_of_token_strings(tokenizer_file, save):
    path = support.shared_file("data/catalogs/office.index.json")
    with open(path) as file:
        catalog = json.load(file)
    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    library.add_tokens(sorted({token for tokens in catalog.values() for token in tokens}))
    wanted = [(item, list(map(library.token_to_id, tokens))) for item, tokens in catalog.items()]
    assert rows(path, tokenizer=save(library)) == wanted


@pytest.mark.parametrize(
    "model",
    [
        models.Unigram([("</s>", 0), ("<unk>", 0), ("a", -1), ("b", -1)], unk_id=1),
        models.BPE({"</s>": 0, "<unk>": 1, "a": 2, "b": 3}, [], unk_token="<unk>"),
        models.BPE({"</s>": 0, "a": 2, "b": 3}, []),
    ],
    ids=["unigram", "bpe", "bpe that drops them"],
)
def test_unknown_characters_are_refused_unless_allowed(write, save, model):
    tokenizer = save(tokenizers.Tokenizer(model))
    path = write("a.txt", "ab\na東京\na大阪\n")
    with pytest.raises(ValueError, match=r"line 2: .* 'a東京', 'a大阪'.*--allow_unknown"):
        sd.read_catalog(path, tokenizer=tokenizer)
    index = sd.build_index(sd.read_catalog(path, tokenizer=tokenizer, allow_unknown=True))
    assert (index.num_items, len(index)) == (3, 2)


@pytest.mark.parametrize("by_normalizer", [False, True])
def test_a_sentencepiece_tokenizer_gets_one_space(write, save, by_normalizer):
    library = tokenizers.Tokenizer(models.BPE({"</s>": 0, "▁": 1, "a": 2, "b": 3, "▁a": 4}, [("▁", "a")]))
    if by_normalizer:
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace()
    options = {"tokenizer": save(library), "text_prefix": " "}
    assert rows(write("a.txt", "ab\nb\n"), **options) == [("ab", [4, 3]), ("b", [1, 3])]
    assert rows(write("b.txt", "x |▁a|b\n"), tokenizer=save(library)) == [("x", [4, 3])]


def test_items_are_removed_by_their_first_word_or_their_text(write, tokenizer_file):
    lines = write("a.txt", "B1 wide comb\nB2\n")
    like = index_of(write("b.txt", "B1 comb\n"), tokenizer=tokenizer_file, item_first=True)
    assert read_item_ids(lines, True, like=like) == ["B1", "B2"]
    assert read_item_ids(lines, True) == ["B1 wide comb", "B2"]
    assert read_item_ids(write("c.txt", "Store 7-11\n"), True) == ["Store 7-11"]
    table = write("a.csv", "name,size\nOslo,1\n")
    assert read_item_ids(table, True, like=index_of(table, tokenizer=tokenizer_file)) == ["Oslo"]


@pytest.mark.parametrize(
    "strings",
    [
        ["<a_1><b_2>", "<a_3><b_4>"],
        ("1 2", "3-4"),
        np.array(["1 2", "3 4"]),
        [["<a_1>", "<b_2>"], ["<a_3>", "<b_4>"]],
    ],
)
def test_ids_as_strings_in_memory(strings):
    assert rows_of(read_strings(strings)) == [(None, [1, 2]), (None, [3, 4])]
    assert sd.build_index(read_strings(strings, ["x", "y"])).items([3, 4]) == ["y"]


def test_texts_in_memory(tokenizer_file, encode):
    source = read_strings(["Oslo", "3 12"], tokenizer=tokenizer_file, text_prefix=" ")
    assert rows_of(source) == [("Oslo", encode(" Oslo")), ("3 12", encode(" 3 12"))]
    assert rows_of(read_strings(["Lima"], [7], like=source.reading)) == [(7, encode(" Lima"))]
    assert read_strings([[1, 2]], like=source.reading) is None
    with pytest.raises(ValueError, match=r"row 1: 'Oslo' is not an ID.*set tokenizer"):
        read_strings(["1 2", "Oslo"])
    with pytest.raises(ValueError, match="for a list of texts"):
        read_strings(np.ones((2, 2), int), tokenizer=tokenizer_file)


def test_texts_do_not_become_the_item_ids_beside_a_likely_key(write, tokenizer_file):
    path = write("a.csv", "geonameid,name,country\n2988507,Paris,FR\n4717560,Paris,US\n")
    options = {"tokenizer": tokenizer_file, "end_token": 0}
    with pytest.raises(ValueError, match="set item_column to geonameid"):
        sd.read_catalog(path, **options)
    for column, item in (("geonameid", 4717560), ("name", "Paris")):
        assert sd.build_index(sd.read_catalog(path, item_column=column, id_columns="name", **options)).ids_of(
            item
        )
