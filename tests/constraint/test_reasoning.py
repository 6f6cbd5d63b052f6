"""A free span before the answer, against the list of every sequence that it allows."""

import itertools

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist import grammar
from tests import reference, support


def spans(tokens, delimiter, budget):
    """Every free span with its delimiter, which is there only at the end."""
    size = len(delimiter)
    written = [[*free, *delimiter] for n in range(budget + 1) for free in itertools.product(tokens, repeat=n)]
    return [row for row in written if all(row[at : at + size] != delimiter for at in range(len(row) - size))]


@pytest.mark.parametrize("shape", [None, (2, 4)])
@pytest.mark.slow
def test_a_catalog_of_varying_length(shape):
    ids, model = [[1], [1, 2, 3], [3, 2]], support.PathModel(5, 2)
    answer = support.place(sd.build_index(ids, 5, end_token=0), shape)
    constraint = sd.reason_first(answer, delimiter=[4, 2], budget=3)
    allowed = [span + row for span in spans(range(1, 5), [4, 2], 3) for row in ids]
    result = model.search(constraint, beam_size=30)
    for request in range(2):
        support.assert_found(
            result, reference.varying_search(allowed, 0, model.logits_after(request), 30), request
        )
    assert all(items for request in answer.items(constraint.answers(result.tokens)) for items in request)


@pytest.mark.slow
def test_a_restricted_catalog_with_offsets():
    ids, offsets = np.array([[0, 1], [1, 0], [1, 1]]), [31, 34]
    answer = support.place(sd.build_index(ids), (1, 2)).restrict(exclude=[[0], [2]])
    constraint = sd.reason_first(
        answer, delimiter=[5], budget=1, vocab_size=37, offsets=offsets, end_token=36
    )
    model = support.PathModel(37, 2)
    result = model.search(constraint, beam_size=80)
    for request, kept in enumerate((ids[1:], ids[:2])):
        allowed = [span + row for span in spans(range(36), [5], 1) for row in (kept + offsets).tolist()]
        odds = reference.sampling_odds(allowed, model.logits_after(request))
        assert dict(support.found(result, request)) == pytest.approx(
            {k: np.log(v[0]) for k, v in odds.items()}, 1e-4
        )
    found = answer.items(constraint.answers(result.tokens))
    assert [{item for items in request for item in items} for request in found] == [{1, 2}, {0, 1}]


@pytest.mark.parametrize("path", ["device", "host"])
@pytest.mark.slow
def test_a_grammar_after_a_delimiter_that_overlaps_itself(path, tokenizer_file):
    answer = grammar.from_regex("yes|12", tokenizer_file, max_length=4, path=path)
    constraint, model = (
        sd.reason_first(answer, delimiter=[1, 1, 7], budget=9),
        support.PathModel(answer.vocab_size, 1),
    )
    model.table[:, [1, 7]] += 7
    result = model.sample(constraint, key=0, num_samples=100)
    assert result.valid.all() and all(map(answer.accepts, constraint.answers(result.tokens[0])))
    assert len(set(result.lengths[0].tolist())) > 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"end_token": 1}, "none of its codes"),
        ({"delimiter": []}, "delimiter"),
        ({"delimiter": [8]}, "end token"),
        ({"budget": -1}, "budget"),
    ],
)
def test_bad_options(options, message):
    answer = support.place(sd.build_index([[1, 2]]), None)
    with pytest.raises(ValueError, match=message):
        sd.reason_first(answer, **{"delimiter": [5], "budget": 2, "vocab_size": 9, "end_token": 8} | options)


def hurried(columns, batch):
    """A model that soon writes the delimiter, token 0, but not at the same time in every beam."""
    model = support.PathModel(columns, batch)
    model.table[:, 0] += 6
    return model


@pytest.mark.parametrize(
    ("mapped", "shape", "live"),
    [(True, None, False), pytest.param(False, (2, 4), True, marks=pytest.mark.slow)],
)
def test_an_index_keeps_its_shortcuts_after_the_free_span(mapped, shape, live):
    ids = support.catalog("uniform", length=9, vocab_size=4, count=30)
    index = sd.build_index(ids[:25], 4).update(add=ids[25:]) if live else sd.build_index(ids, 4)
    tokens = (
        np.array([[4, 2, 3, 1], [1, 4, 2, 3], [2, 1, 4, 3]] * 3)
        if mapped
        else np.tile(np.arange(1, 5), (9, 1))
    )
    placing = {"token_map": tokens} if mapped else {"offsets": 1}
    constraint = sd.reason_first(
        support.place(index, shape), delimiter=[0], budget=2, vocab_size=6, end_token=5, **placing
    )
    model, reorders = hurried(6, 2), []

    def reorder(paths, parents):
        jax.debug.callback(lambda: reorders.append(1))
        return jax.numpy.take_along_axis(paths.reshape(2, -1), parents, 1)

    result = model.search(constraint, beam_size=6, reorder=reorder, step_many=support.path_step_many)
    allowed = [span + row for span in spans(range(5), [0], 2) for row in tokens[range(9), ids].tolist()]
    for request in range(2):
        padded = [row + [5] * (12 - len(row)) for row in allowed]
        expected = reference.search_by_rule(
            reference.children(padded).get, 12, finished_after(model.logits_after(request), allowed), 6
        )
        support.assert_found(result, [(tuple(t for t in row if t != 5), s) for row, s in expected], request)
    assert len(set(result.lengths.ravel().tolist())) > 1, "the beams should leave the span at different times"
    assert all(index.items(codes) for codes in constraint.answers(result.tokens).reshape(-1, 9))
    assert result.model_calls < 11 and len(reorders) < 9
    if live:
        early = model.search(constraint, beam_size=6, stop_early=True)
        assert early.model_calls < 8
        assert [sorted(rows) for rows in early.tokens.tolist()] == [
            sorted(rows) for rows in result.tokens.tolist()
        ]


def finished_after(logits_after, allowed):
    """After a whole answer of fixed length the end token, 5, is certain."""
    whole = set(map(tuple, allowed))
    return lambda prefix: (
        [-np.inf] * 5 + [0] if tuple(prefix) in whole or 5 in prefix else logits_after(prefix)
    )
