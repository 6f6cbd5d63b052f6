"""The record of how a catalog was read, and reading more files in the same way."""

import json
import pathlib

import numpy as np
import pytest
import tokenizers
from absl import flags

import static_dist as sd
from static_dist._catalog import Reading
from static_dist.launch.commands.flags import _reading
from tests.catalog.helpers import index_of, rows, rows_of, short


@pytest.mark.parametrize(
    ("ids", "options", "formats", "spelled"),
    [
        (["<a_60><b_7>", "<a_0><b_200>"], {}, ("<a_{}>", "<b_{}>"), "<b_5>"),
        (["<a_060><b_100>", "<a_100><b_007>"], {}, ("<a_{:03d}>", "<b_{:03d}>"), "<b_005>"),
        (
            ["<|sid_begin|><|s1_3|><|s2_260|><|sid_end|>"],
            {"level_offsets": [0, 256]},
            ("<|s1_{}|>", "<|s2_{}|>"),
            "<|s2_261|>",
        ),
        (["<a_1><b_2>", "<a_02><b_3>"], {}, None, None),
        (["1 2"], {}, None, None),
    ],
)
@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_the_spelling_of_codes(write, name, ids, options, formats, spelled):
    text = json.dumps(ids) if name == "a.json" else "\n".join(["sid", *ids])
    reading = sd.read_catalog(write(name, text), **options).reading
    assert reading.code_formats == formats
    assert Reading.from_json(json.loads(json.dumps(reading.to_json()))) == reading
    if spelled:
        assert reading.spell(1, 5) == spelled


@pytest.mark.parametrize(
    ("first", "options", "second", "wanted"),
    [
        ("item,sid\na,3 260\n", {"level_offsets": [3, 259]}, "item,sid\nb,4 261\n", [("b", [1, 2])]),
        ("item,sid\na,1 2\n", {"end_token": 0}, "item,sid\nb,1\nc,1 2\n", [("b", [1]), ("c", [1, 2])]),
        (
            "u,v,x,y\na,b,1 1,2 2\n",
            {"id_columns": "y", "item_column": "v"},
            "Y,x,V,u\n3 3,4 4,c,d\n",
            [("c", [3, 3])],
        ),
        ("u,y\na,1 1\n", {"id_columns": "y", "item_column": "u"}, "item,sid\nb,3 3\n", [("b", [3, 3])]),
        ("item,sid\n7,1 1\n", {"item_column": ""}, "item,sid\n8,3 3\n", [(None, [3, 3])]),
        ("sid,shelf_id\n1 1,5\n2 2,5\n", {}, "sid,shelf_id\n3 3,6\n", [(None, [3, 3])]),
        ("item,0,1\na,5,5\n", {"header": True}, "item,0,1\nb,3,3\n", [("b", [3, 3])]),
        ("7,1,1\n", {"item_column": "column0"}, "8,3,3\n", [(8, [3, 3])]),
        ("7,1,1\n", {"item_column": "column0"}, "3 3\n", [(None, [3, 3])]),
        ("c0,c1\n1,1\n", {}, "c0,c1,c2\n1,2,3\n", [(None, [1, 2, 3])]),
        ("7 1 1\n", {"item_first": True}, "8 3 3\n", [(8, [3, 3])]),
        ('{"1-1": [5, 6]}', {"item_first": False}, '{"3-3": [7]}', [(7, [3, 3])]),
        ('{"1-1": [5, 6]}', {"item_first": False}, '{"h": [3, 3]}', [("h", [3, 3])]),
        ('{"9": [5]}', {"codebook_sizes": [8, 8]}, '{"27": [7]}', [(7, [3, 3])]),
        (
            "sid,stock\n0 0,1\n1 2,0\n",
            {"where": "stock > 0", "drop_padding": True},
            "sid,stock\n0 0,1\n3 3,0\n",
            [(0, [0, 0])],
        ),
    ],
    ids=short,
)
def test_later_files_are_read_as_the_first_was(write, first, options, second, wanted):
    like = index_of(write("first", first), **options)
    assert rows(write("second", second), like=like) == wanted


def test_a_catalog_is_read_again_like_an_index(write):
    like = index_of(write("a.csv", "sid\n3 260\n"), level_offsets=[3, 259])
    catalog = sd.read_catalog(write("b.csv", "sid,stock\n4 261,0\n5 262,1\n"), where="stock > 0")
    again = catalog.read_like(like.reading, {"few": "stock < 5"})
    assert (rows_of(again), again.numbered_by_row, again.num_rows) == ([(1, [2, 3])], True, 2)
    assert next(iter(again)).subsets == (("few", "stock < 5"),)
    assert again.read_like(like.reading, {"few": "true"}) is again


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("sid\n<a_4><b_261>\n", {"level_offsets": [0, 256]}, r"built with level_offsets=\[3, 259\]"),
        ("sid\n<a_4><b_261>\n", {"level_offsets": [0, 0]}, r"built with level_offsets=\[3, 259\]"),
        ("sid\n<a_4><b_261>\n", {"end_token": 0}, "built without end_token"),
        ("sid\n<a_4><b_261>\n", {"tokenizer": "some/model"}, "built without tokenizer"),
        ("sid\n<a_4><c_261>\n", {}, "level 1 as <c_261>, but .* such as <b_261>"),
        ("sid\n1 2\n", {}, r"line 2: \[1, 2\] lies below the index's level_offsets"),
    ],
    ids=short,
)
def test_a_contradiction_is_refused(write, text, options, message):
    like = index_of(write("a.csv", "sid\n<a_3><b_260>\n"), level_offsets=[3, 259])
    with pytest.raises(ValueError, match=message):
        sd.read_catalog(write("b.csv", text), like=like, **options)


def test_the_tokenizer_is_known_by_its_contents(write, tokenizer_file):
    saved = pathlib.Path(tokenizer_file).read_text("utf-8")
    own = write("own.json", saved)
    names = write("names.txt", "Oslo\n7-11\n")
    options = {"text_prefix": " ", "end_token": 1}
    wanted = rows(names, tokenizer=own, **options)
    like = index_of(names, tokenizer=own, **options)
    assert rows(names, like=like) == wanted
    assert rows(write("tokens.csv", "item,sid\nx,5 6\n"), like=like) == [("x", [5, 6])]
    assert rows(write("tokens.json", '{"x": [5, 6]}'), like=like) == [("x", [5, 6])]
    with pytest.raises(ValueError, match="built with text_prefix=' '"):
        rows(names, like=like, text_prefix="x")

    changed = tokenizers.Tokenizer.from_file(tokenizer_file)
    changed.normalizer = tokenizers.normalizers.Lowercase()
    changed.save(str(own))
    with pytest.raises(ValueError, match="has changed since the index was built"):
        rows(names, like=like)
    with pytest.raises(ValueError, match="differs from the one that the index was built with"):
        rows(names, like=like, tokenizer=own)
    own.unlink()
    with pytest.raises(ValueError, match="set tokenizer to a copy of it"):
        rows(names, like=like)
    assert rows(names, like=like, tokenizer=write("moved.json", json.dumps(json.loads(saved)))) == wanted


def from_flags(path, *arguments, like=None):
    values = flags.FlagValues()
    _reading.define_flags(values)
    values(["build", *arguments])
    return rows_of(_reading.catalog(values, [path], like=like))


def test_the_flags(write, tmp_path, tokenizer_file):
    assert from_flags(write("a.txt", "7 1 2\n"), "--item_first") == [(7, [1, 2])]
    assert from_flags(write("a.json", '{"1-2": [7]}'), "--noitem_first") == [(7, [1, 2])]
    np.save(tmp_path / "a.npy", np.array([10]))
    assert from_flags(tmp_path / "a.npy", "--codebook_sizes=8,8") == [(None, [1, 2])]
    names = write("names.txt", "Oslo\n")
    like = sd.build_index(sd.read_catalog(names, tokenizer=tokenizer_file, text_prefix=" "))
    assert from_flags(names, "--allow_unknown", like=like) == rows(
        names, tokenizer=tokenizer_file, text_prefix=" "
    )
    with pytest.raises(ValueError, match="built with text_prefix=' '"):
        from_flags(names, "--text_prefix=", like=like)
    like = sd.build_index(sd.read_catalog(write("b.json", "[[1, 2]]"), level_offsets=1))
    with pytest.raises(ValueError, match=r"built with level_offsets=\[1, 1\]"):
        from_flags(names, "--level_offsets=0", like=like)


def test_an_array_with_a_row_for_each_level_is_refused(tmp_path):
    np.save(tmp_path / "ids.npy", np.zeros((4, 900), int))
    with pytest.raises(ValueError, match=r"shape \[4, 900\].*transpose"):
        sd.read_catalog(tmp_path / "ids.npy")


def test_offsets_are_suggested_only_where_the_rows_show_them(write):
    many = write("many.csv", "item,sid\n" + "".join(f"i{n},{n} {n + 20} {n + 40}\n" for n in range(20)))
    assert "level_offsets" in str(sd.read_catalog(many))
    assert "level_offsets" not in str(sd.read_catalog(write("one.csv", "item,sid\nx,1 2 3\n")))
    assert "level_offsets" not in str(sd.read_catalog(many, like=sd.build_index(sd.read_catalog(many))))
