"""Tokenizers of each family: their text, their end token, and their tokens in a grammar."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
import tokenizers

from static_dist import grammar
from static_dist._hub import load_tokenizer
from tests import support
from tests.grammar.walking import walk

PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁yes", "▁no", "yes", "no", "ye", "s", "é", "▁é", '"', '▁"', "1"]


def save(library, folder):
    library.save(path := str(folder / "tokenizer.json"))
    return path


@pytest.fixture(scope="module")
def like_t5(tmp_path_factory):
    library = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES], 2))
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    library.decoder = tokenizers.decoders.Metaspace()
    library.add_special_tokens(PIECES[:3])
    return save(library, tmp_path_factory.mktemp("t5"))


@pytest.fixture(scope="module")
def like_llama(tmp_path_factory):
    names = [*PIECES, *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({name: token for token, name in enumerate(names)}, [], byte_fallback=True)
    library = tokenizers.Tokenizer(model)
    steps = tokenizers.decoders
    library.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    library.add_special_tokens(PIECES[:3])
    return save(library, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def with_added_tokens(tokenizer_file, tmp_path_factory):
    library = tokenizers.Tokenizer.from_file(tokenizer_file)
    library.add_tokens(["<think>", "café"])
    return save(library, tmp_path_factory.mktemp("added"))


def test_decode_gives_the_text_of_any_tokens(tokenizer_file, like_t5):
    rng = np.random.default_rng(0)
    for source in (tokenizer_file, like_t5):
        tokenizer = load_tokenizer(source, None)
        for tokens in rng.integers(tokenizer.vocab_size, size=(300, 4)):
            assert tokenizer.decode(tokens) == tokenizer.library.decode(tokens, skip_special_tokens=False)


def test_a_continuation_keeps_its_first_space(like_llama):
    tokenizer = load_tokenizer(like_llama, None)
    tokens = [tokenizer.vocabulary[name] for name in ("▁yes", "<0xE2>", "<0x82>", "<0xAC>", "▁no")]
    assert tokenizer.decode(tokens) == " yes€ no"


def test_added_tokens_are_listed_and_spelled(with_added_tokens):
    tokenizer = load_tokenizer(with_added_tokens, None)
    last = tokenizer.vocab_size - 1
    assert tokenizer.added_tokens == {"<|endoftext|>": 0, "<|think|>": 1, "<think>": last - 1, "café": last}
    assert tokenizer.added_tokens.items() <= tokenizer.vocabulary.items()
    assert tokenizer.special_tokens == {0, 1}
    assert tokenizer.decode([last - 1, last, 1]) == "<think>café<|think|>"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"generation_config": {"eos_token_id": [1, 0]}}, [1, 0]),
        ({"generation_config": {"eos_token_id": 1}, "config": {"eos_token_id": 0}}, [1]),
        ({"generation_config": {"eos_token_id": [9999, 1]}}, [1]),
        ({"generation_config": {}, "config": {"eos_token_id": [1, 0]}}, [1, 0]),
        (
            {"generation_config": {"eos_token_id": [0, 1]}, "tokenizer_config": {"eos_token": "<|think|>"}},
            [1, 0],
        ),
        ({"generation_config": {"eos_token_id": [0]}, "tokenizer_config": {"eos_token": "<|think|>"}}, [0]),
        (
            {
                "generation_config": {"eos_token_id": [0, 1]},
                "tokenizer_config": {"eos_token": "<|endoftext|>", "chat_template": "{{ text }}<|think|>"},
            },
            [1, 0],
        ),
    ],
)
def test_the_checkpoint_names_the_end_token(files, expected, tokenizer_file, tmp_path):
    shutil.copy(tokenizer_file, tmp_path)
    assert load_tokenizer(tmp_path, None).end_token == 0
    for name, settings in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path, None)
    assert [tokenizer.end_token, *tokenizer.other_end_tokens] == expected
    assert load_tokenizer(tmp_path, 7).end_token == 7


def test_damaged_settings_are_named(tokenizer_file, tmp_path):
    shutil.copy(tokenizer_file, tmp_path)
    (tmp_path / "generation_config.json").write_text("[1")
    with pytest.raises(ValueError, match=r"generation_config\.json is not a JSON object"):
        load_tokenizer(tmp_path, None)


@pytest.mark.parametrize("path", ["device", "host"])
def test_an_added_token_is_text_unless_it_is_special(path, with_added_tokens):
    names = load_tokenizer(with_added_tokens, None).vocabulary
    constraint = grammar.from_regex(r"<\|?think\|?>|café", with_added_tokens, path=path)
    rows = [[names[name]] for name in ("<think>", "café", "<|think|>")]
    assert walk(constraint, rows) == [True, True, False]


def test_a_lark_grammar_can_name_any_added_token(with_added_tokens):
    tokenizer = load_tokenizer(with_added_tokens, None)
    think = tokenizer.vocabulary["<think>"]
    letters = [tokenizer.vocabulary[letter] for letter in "<think>"]
    constraint = grammar.from_lark('start: <think> "a<think>" <|think|>', with_added_tokens)
    a = tokenizer.vocabulary["a"]
    rows = [[think, a, think, 1], [think, a, *letters, 1], [*letters, a, think, 1]]
    assert walk(constraint, rows) == [True, True, False]


@pytest.mark.parametrize("path", ["device", "host"])
@pytest.mark.parametrize("pattern", ["(yes|no)( é)?", "( ?(yes|no))*"])
def test_the_space_that_starts_a_text_of_t5_is_no_part_of_it(pattern, path, like_t5):
    library = tokenizers.Tokenizer.from_file(like_t5)
    constraint = grammar.from_regex(pattern, like_t5, path=path)
    rows = [list(row) for size in range(4) for row in itertools.product(range(3, 12), repeat=size)]
    expected = [bool(re.fullmatch(pattern, library.decode(row))) for row in rows]
    assert walk(constraint, rows) == expected
    assert list(map(constraint.accepts, rows)) == expected


@pytest.mark.parametrize("path", ["device", "host"])
def test_a_schema_needs_tokens_for_its_marks(path, like_t5):
    tokenizer = load_tokenizer(like_t5, None)
    constraint = grammar.from_json_schema({"enum": ["yes", 1]}, like_t5, path=path)
    assert list(map(constraint.accepts, tokenizer.encode(['"yes"', "1", '"no"']))) == [True, True, False]
    with pytest.raises(ValueError, match="no text that this tokenizer can write"):
        grammar.from_json_schema({"type": "object", "additionalProperties": False}, like_t5, path=path)


@pytest.mark.parametrize("path", ["device", "host"])
def test_single_bytes_of_sentencepiece_are_text(path, like_llama):
    names = load_tokenizer(like_llama, None).vocabulary
    constraint = grammar.from_regex(" yes€", like_llama, path=path)
    euro = [names[name] for name in ("<0xE2>", "<0x82>", "<0xAC>")]
    assert constraint.accepts([names["▁yes"], *euro]) and not constraint.accepts([names["yes"], *euro])


@pytest.mark.slow
@pytest.mark.parametrize("path", ["device", "host"])
def test_the_real_t5(path):
    name = support.hub_model("google-t5/t5-small")
    constraint = grammar.from_regex("(yes|no), [0-9]+ times", name, path=path)
    rows = load_tokenizer(name, None).encode(["yes, 12 times", "no, 3 times", "maybe, 3 times", "yes, times"])
    assert walk(constraint, rows) == [True, True, False, False]


def test_wordpiece_is_decoded_but_refused_in_a_grammar(tmp_path):
    library = tokenizers.Tokenizer(
        tokenizers.models.WordPiece({"</s>": 0, "a": 1, "##b": 2}, unk_token="</s>")
    )
    library.decoder = tokenizers.decoders.WordPiece()
    path = save(library, tmp_path)
    assert load_tokenizer(path, None).decode([1, 2, 1]) == "ab a"
    with pytest.raises(ValueError, match=r"spell out bytes.*WordPiece"):
        grammar.from_regex("a", path)


def test_a_lark_grammar_can_name_the_end_token(tokenizer_file):
    constraint = grammar.from_lark('start: "ab" <|endoftext|>', tokenizer_file)
    rows = load_tokenizer(tokenizer_file, None).encode(["ab", "a"])
    assert list(map(constraint.accepts, rows)) == [True, False]
