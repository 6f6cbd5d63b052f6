"""Tokenizers of each family: their text, their end token, and their tokens in a grammar."""

import json
import shutil

import numpy as np
import pytest
import tokenizers

from static_dist._catalog import load_tokenizer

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
