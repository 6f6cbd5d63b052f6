"""IDs of varying length that come from text, through the readers and the commands."""

import gzip
import json

import pytest
import tokenizers

import static_dist as sd
from static_dist.launch import _cli
from tests import support

NAMES = ["Oslo", "Oslo, Norway", 'say "€"', "007", "<|endoftext|>", "😀"]
QUOTED = ['"' + name.replace('"', '""') + '"' for name in NAMES]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "\n".join(NAMES).encode()),
        ("names.txt.gz", gzip.compress(("\ufeff" + " \r\n\r\n".join(NAMES)).encode())),
        ("names.json", json.dumps(NAMES).encode()),
        ("names.jsonl", "\n".join(json.dumps({"label": name, "size": 1}) for name in NAMES).encode()),
        ("names.csv", "".join(f"{name},XX\n" for name in ["Name", *QUOTED]).encode()),
    ],
    ids=["lines", "packed lines", "json", "jsonl", "csv"],
)
def test_text_in_any_form(name, content, tokenizer_file, tmp_path):
    (tmp_path / name).write_bytes(content)
    index = sd.build_index(sd.read_catalog(tmp_path / name, tokenizer=tokenizer_file, text_prefix=" "))
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    tokenizer.encode_special_tokens = True
    assert (index.end_token, index.vocab_size, len(index)) == (0, tokenizer.get_vocab_size(), len(NAMES))
    assert [index.items(tokenizer.encode(" " + text).ids) for text in NAMES] == [[text] for text in NAMES]


def test_an_accent_saved_apart_gives_the_same_id(tokenizer_file, tmp_path):
    (tmp_path / "names").write_text("\u00e9\ne\u0301\n", "utf-8")
    index = sd.build_index(sd.read_catalog(tmp_path / "names", tokenizer=tokenizer_file))
    assert (len(index), index.num_items) == (1, 2)


@pytest.mark.slow
def test_the_commands_take_text_and_lists(tokenizer_file, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "names": "Oslo\nOslo, Norway\nLima\n",
        "new": "ab\n",
        "gone": "Oslo, Norway\n",
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "lists.csv").write_text("item,sid\na,1 2 3\nb,1\n")
    support.write_requests("in", [[1]])
    for command in (
        f"build --catalog=names --output=index --tokenizer={tokenizer_file}",
        f"update --index=index --add=new --remove=gone --tokenizer={tokenizer_file}",
        "compact --index=index",
        "inspect --index=index",
        "decode --index=index --requests=in --output=out --model=untrained --length_penalty=1",
        "build --catalog=lists.csv --output=lists --end_token=0",
    ):
        assert _cli.run(command.split()) == 0
    decode = tokenizers.Tokenizer.from_file(tokenizer_file).decode
    found = {
        decode(result["tokens"]): result["items"] for result in support.read_answers("out")[0]["results"]
    }
    assert found == {name: [name] for name in ("Oslo", "Lima", "ab")}
    assert sd.load_index("lists").items([1]) == ["b"]
    (tmp_path / "names").write_text("Oslo\n", "utf-16")
    assert _cli.run(["build", "--catalog=names", "--output=index", f"--tokenizer={tokenizer_file}"]) == 1
    assert "not UTF-8" in capsys.readouterr().err
