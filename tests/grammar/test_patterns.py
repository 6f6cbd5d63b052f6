"""Patterns, against `re`, by way of the masks that a search would see."""

import functools
import itertools
import re

import hypothesis
import llguidance
import numpy as np
import pytest
from hypothesis import strategies as st

from static_dist import grammar
from static_dist._hub import load_tokenizer
from tests.grammar.walking import walk, walk_texts

ALPHABET = "abA1 é€😀\n"
TEXTS = ["".join(text) for size in range(4) for text in itertools.product(ALPHABET, repeat=size)]
ATOMS = [
    *"ab1é€😀.",
    r"\d",
    r"\s",
    r"\w",
    r"\W",
    "[^a]",
    "[a-é]",
    r"[^\d€]",
    "(?i:a)",
    "(?s:.)",
    r"(?a:\w)",
    "()",
]
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds(
            "({}){}".format, inner, st.sampled_from(["*", "+", "?", "*?", "{2}", "{,2}", "{2,}", "{0}"])
        ),
    ),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def spellings(tokenizer):
    """Each text as the tokenizer cuts it, and one token a byte."""
    cut = [found.ids for found in tokenizer.encode_batch(TEXTS)]
    single = [[tokenizer.token_to_id(c) for t in ids for c in tokenizer.id_to_token(t)] for ids in cut]
    return list(zip(TEXTS * 2, cut + single, strict=True))


def check_against_re(pattern, path, tokenizer_file, spellings):
    constraint = grammar.from_regex(pattern, tokenizer_file, max_length=32, path=path)
    texts, rows = zip(*spellings, strict=True)
    expected = [bool(re.fullmatch(pattern, text)) for text in texts]
    assert walk(constraint, rows) == expected
    assert [constraint.accepts(row) for row in rows[::7]] == expected[::7]


@pytest.mark.exact
@hypothesis.settings(max_examples=40)
@hypothesis.given(pattern=PATTERNS, anchored=st.booleans())
def test_the_masks_of_the_device_agree_with_re(pattern, anchored, tokenizer_file, spellings):
    check_against_re(f"^{pattern}$" if anchored else pattern, "device", tokenizer_file, spellings)


@pytest.mark.slow
@hypothesis.settings(max_examples=12)
@hypothesis.given(pattern=PATTERNS, anchored=st.booleans())
def test_the_masks_of_the_host_agree_with_re(pattern, anchored, tokenizer_file, spellings):
    check_against_re(f"^{pattern}$" if anchored else pattern, "host", tokenizer_file, spellings)


@pytest.mark.parametrize("path", ["device", "host"])
@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        ("yes|yesterday", "yesterday"),
        (r"[0-9]+(\.[0-9]+)?", "1.5"),
        ("^a$|^b$", "b"),
        ("/\"'\\\\", "/\"'\\"),
        ("(?i)k", "\u212a"),
    ],
)
def test_patterns_that_compilers_get_wrong(pattern, text, path, tokenizer_file, tokenizer):
    constraint = grammar.from_regex(pattern, tokenizer_file, max_length=32, path=path)
    ids = tokenizer.encode(text).ids
    if path == "device":
        assert walk(constraint, [ids, [*ids, 1], []]) == [True, False, False]
    assert constraint.accepts(ids) and constraint.accepts([*ids, 0, 0])
    assert not any(map(constraint.accepts, ([*ids, 0, ids[0]], [*ids, 1], [*ids, 9999], [-1], [])))


def test_only_utf8_is_written(tokenizer_file):
    constraint = grammar.from_regex("(?s).", tokenizer_file, max_length=32)
    tokenizer = load_tokenizer(tokenizer_file, None)
    token_of = {tokenizer.spelling(token): token for token in range(tokenizer.vocab_size)}
    malformed = [b"\xc0\x80", b"\xe0\x9f\xbf", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80", b"\xe2\x82"]
    rows = [[token_of[bytes([byte])] for byte in text] for text in [*malformed, b"\xf4\x8f\xbf\xbf"]]
    assert walk(constraint, rows) == [False] * len(malformed) + [True]


def test_both_paths_give_the_same_masks(tokenizer_file, tokenizer):
    rows = [tokenizer.encode(text).ids for text in ("3.5é€😀", "12a", "b1", "1€")]
    tokens = np.array([row + [0] * (12 - len(row)) for row in rows])
    device, host = (
        grammar.from_regex(r"\d+(\.\d)?[é€😀]+", tokenizer_file, max_length=30, path=path).sequence_masks(
            tokens
        )
        for path in ("device", "host")
    )
    np.testing.assert_array_equal(device, host)
    assert device[:, -1].sum(-1).tolist() == [1, 0, 0, 1]


def test_the_limits_of_the_host_do_not_add_up_over_beams(tokenizer_file, monkeypatch):
    limits = functools.partial(llguidance.LLParserLimits, max_lexer_states=100)
    monkeypatch.setattr(llguidance, "LLParserLimits", limits)
    texts = [letter * 30 for letter in "ghjkpqvwxz"]
    constraint = grammar.from_regex("|".join(texts), tokenizer_file, path="host")
    assert walk_texts(constraint, tokenizer_file, texts) == [True] * len(texts)
