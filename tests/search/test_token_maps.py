"""Codes that lie anywhere in the model's vocabulary."""

import contextlib
import json

import jax
import numpy as np
import pytest
import tokenizers

import static_dist as sd
from static_dist._index import check_offsets
from tests import reference, support

slow = pytest.mark.slow
IDS = support.catalog("skewed")


def shuffled_map(ids, vocab_size=40, columns=170):
    """As in real checkpoints, a code that no item uses has no token."""
    tokens = (
        np.random.default_rng(0).permutation(columns)[: ids.shape[1] * vocab_size].reshape(-1, vocab_size)
    )
    used = np.zeros(tokens.shape, bool)
    used[range(ids.shape[1]), ids] = True
    assert not used.all()
    return np.where(used, tokens, -1)


@pytest.mark.exact
@pytest.mark.parametrize(
    ("normalize", "shape"),
    [("level", None), pytest.param("vocab", (2, 4), marks=slow), pytest.param("allowed", (1, 2), marks=slow)],
)
def test_the_search_equals_the_reference(normalize, shape):
    ids, model = IDS[:200], support.PathModel(170, batch=2)
    token_map, constraint = shuffled_map(ids), support.place(sd.build_index(ids, 40), shape)
    search = jax.jit(lambda c, table: model.search(c, beam_size=6, token_map=table, normalize=normalize))
    result = search(constraint, token_map)
    for request in range(2):
        expected = reference.mapped_search(ids, model.logits_after(request), 6, token_map, normalize)
        support.assert_found(result, expected, request)


@slow
def test_sampling_and_varying_lengths_with_one_row():
    ids, token_map = [[1], [1, 2, 3], [3, 2], [2, 2]], np.array([[6, 4, 0, 2, -1]])
    model, constraint = support.PathModel(7, 1), support.place(sd.build_index(ids, 5, end_token=0), None)
    spelled = [token_map[0, row].tolist() for row in ids]
    scores = dict(reference.varying_search(spelled, 6, model.logits_after(0), 9))
    for result in (
        model.search(constraint, beam_size=4, token_map=token_map),
        model.sample(constraint, key=0, num_samples=4, distinct=True, token_map=token_map),
    ):
        assert {tuple(token_map[0, one]): score for one, score in support.found(result)} == pytest.approx(
            scores, 1e-5
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_map": [[0, 1], [2, 3]], "offsets": 1}, "not both"),
        ({"token_map": [0, 1]}, r"\[length=2, vocab_size=2\]"),
        ({"token_map": [[0.0, 1.0]]}, "must be integers"),
        ({"token_map": [[0, -2]]}, "-1 for a code"),
        ({"token_map": [[0, 1], [3, 3]]}, "two codes of level 1 the token 3"),
        ({"token_map": [[0, 4]]}, "4 columns, but token_map has the token 4"),
    ],
)
def test_bad_maps(options, message):
    with pytest.raises(ValueError, match=message):
        support.PathModel(4, 1).search(support.place(sd.build_index([[0, 1]]), None), beam_size=1, **options)


@pytest.fixture
def checkpoint(tokenizer_file, tmp_path):
    """A tokenizer that gained code tokens in the usual way, in sorted-string order."""
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
    tokenizer.add_tokens(sorted(["<a_2>", "<a_10>", "<b_1>", "<b_11>"]))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path, tokenizer.token_to_id


def from_file(folder, rows, **options):
    (folder / "items.json").write_text(json.dumps(dict(enumerate(rows))))
    return sd.build_index(sd.read_catalog(folder / "items.json", **options))


def entries(token_map):
    return {(level, code): token_map[level, code] for level, code in np.argwhere(token_map >= 0).tolist()}


def test_the_map_comes_from_the_catalogs_spelling_or_a_format(checkpoint):
    folder, token = checkpoint
    expected = {
        (0, 2): token("<a_2>"),
        (0, 10): token("<a_10>"),
        (1, 1): token("<b_1>"),
        (1, 11): token("<b_11>"),
    }
    assert expected[0, 10] < expected[0, 2]
    from_file(folder, [["<a_2>", "<b_11>"], ["<a_10>", "<b_1>"]]).save(folder / "index")
    assert entries(sd.make_token_map(sd.load_index(folder / "index"), folder)) == expected
    bare = sd.build_index([[2, 11], [10, 1]])
    for token_format in ("<{letter}_{code}>", ["<a_{}>", "<b_{code}>"]):
        assert entries(sd.make_token_map(bare, folder, token_format)) == expected
    with pytest.raises(ValueError, match="set token_format"):
        sd.make_token_map(bare, folder)
    with pytest.raises(ValueError, match=r"must hold \{code\}"):
        sd.make_token_map(bare, folder, "<{name}>")


def test_a_used_code_with_no_token_is_named(checkpoint):
    index = from_file(checkpoint[0], [["<a_2>", "<b_11>"]]).update(add=[[2, 7]], item_ids=[9])
    with pytest.raises(ValueError, match="lacks the token '<b_7>', which items use at level 1"):
        sd.make_token_map(index, checkpoint[0])


def test_level_offsets_are_the_models_tokens(checkpoint):
    index = from_file(checkpoint[0], [[10, 21], [11, 20]], level_offsets=[10, 20])
    assert sd.make_token_map(index, checkpoint[0]).tolist() == [[10, 11], [20, 21]]


def test_an_index_of_text_needs_its_own_tokenizer(checkpoint, tokenizer_file):
    folder, _ = checkpoint
    (folder / "names.txt").write_text("Oslo\nLima\n")
    index = sd.build_index(sd.read_catalog(folder / "names.txt", tokenizer=tokenizer_file))
    assert sd.make_token_map(index, folder).tolist() == [list(range(index.vocab_size))]
    other = tokenizers.ByteLevelBPETokenizer()
    other.train_from_iterator(["quite other words"], 300, 1, False, ["<|endoftext|>"])
    other.save(str(folder / "other.json"))
    with pytest.raises(ValueError, match="built with another tokenizer"):
        sd.make_token_map(index, folder / "other.json")


@pytest.mark.parametrize(
    ("names", "offsets", "fits"),
    [
        ("<a_10> <a_11> <a_2> <b_0> <b_1>", [1, 4], False),
        ("<a_0> <a_1> <b_0> <b_1>", [2, 3], False),
        ("<a_0> <a_1> <a_10> <a_2> <b_0> <b_1>", [1, 5], True),  # the codes in use are where the offsets say
        ("<sid_0> <sid_1> <sid_2> <sid_3>", [1, 3], True),
        ("<a_1> <a_2> <b_1> <b_2>", [1, 3], True),
        ("<extra_id_3> <extra_id_2> <extra_id_1> <extra_id_0>", [1, 3], True),
    ],
)
def test_the_names_of_the_tokens_check_the_offsets_of_bare_codes(tmp_path, names, offsets, fits):
    vocabulary = {name: token for token, name in enumerate(["</s>", *names.split()])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "</s>")).save(
        str(tmp_path / "tokenizer.json")
    )
    with contextlib.nullcontext() if fits else pytest.raises(ValueError, match="set token_format"):
        check_offsets(sd.build_index([[0, 1], [1, 0]]), tmp_path, offsets)
