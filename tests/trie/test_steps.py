"""start, mask and advance, against a dictionary trie."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import static_dist as sd
from static_dist import sharding
from static_dist._catalog import Chunk
from static_dist._index import LINKS, LIST, TOKENS
from static_dist._index._contents import Contents
from static_dist._index._format import Coding
from static_dist._index.build._builder import build_trie
from tests import reference
from tests.support import PathModel, catalog, make_mesh, place


def check_walk(constraint, ids, paths, hint=False):
    trie, state = reference.children(ids), constraint.start(*paths.shape[:2])
    for depth in range(constraint.length + 1):
        position = depth if hint and depth < constraint.length else None
        mask = np.asarray(constraint.mask(state, position=position))
        assert mask.shape == (*paths.shape[:2], constraint.vocab_size)
        for beam in np.ndindex(paths.shape[:2]):
            assert set(np.flatnonzero(mask[beam])) == trie.get(tuple(paths[beam][:depth]), set())
        if depth < constraint.length:
            state = constraint.advance(state, paths[..., depth], position=position)


def paths_through(ids, vocab_size):
    """Every ID, and every ID with one token changed, perhaps to no code at all."""
    rng, strayed = np.random.default_rng(0), ids.copy()
    strayed[np.arange(len(ids)), rng.integers(0, ids.shape[1], len(ids))] = rng.integers(
        -3, vocab_size + 40, len(ids)
    )
    return np.concatenate([ids, strayed]).reshape(2, -1, ids.shape[1])


@pytest.mark.parametrize(
    ("length", "vocab_size", "shape", "hint"),
    [
        (4, 40, None, True),
        pytest.param(4, 40, (2, 4), True, marks=pytest.mark.slow),
        pytest.param(20, 33, (1, 3), False, marks=pytest.mark.exact),
        pytest.param(9, 300, (2, 4), False, marks=pytest.mark.slow),
        pytest.param(5, 70_000, (1, 2), False, marks=pytest.mark.slow),
    ],
)
def test_masks_equal_the_trie(length, vocab_size, shape, hint):
    ids = catalog("skewed", length, vocab_size, 60 if vocab_size > 300 else 600)
    check_walk(place(sd.build_index(ids, vocab_size), shape), ids, paths_through(ids, vocab_size), hint)


def test_the_kernels_worked_example():
    constraint = sharding.place(sd.build_index([[1, 2, 3], [1, 4, 5], [6, 0, 7]], 8, dense_levels=0))
    (segment,) = constraint._tries[0].segments
    assert np.asarray(segment[TOKENS]).view(np.uint8)[:4].tolist() == [1, 6, 2, 4]
    tail = 1 << 63
    assert np.asarray(segment[LINKS]).view(np.uint64)[:4, 0].tolist() == [
        LIST << 61 | 2 << 38 | 2,
        tail | 0b1_111_000,
        tail | 0b1_011,
        tail | 0b1_101,
    ]


def test_copied_and_sharded_levels_together_on_an_explicit_mesh():
    ids = catalog("uniform", 5, 20, 2000)
    mesh = make_mesh(2, 4, types=(AxisType.Explicit,) * 2)
    constraint = sharding.place(sd.build_index(ids, 20), mesh, copy_bytes=5000)
    assert [segment.sharded for segment in constraint._tries[0].segments] == [False, True, False]
    check_walk(constraint, ids, paths_through(ids, 20))


@pytest.mark.parametrize(
    "origin", [2**31 - 300, pytest.param(2**32 - 300, marks=pytest.mark.slow), 5 * 2**32 - 300]
)
def test_numbering_from_high_offsets(origin):
    """Slots, pooled tokens and items are all numbered across the boundary."""
    ids, model = catalog("skewed", 16, 40, 600), PathModel(40, batch=2)
    index = sd.Index(Contents.of(build_trie(Chunk.of(ids), Coding(40), None, origin)))
    assert index.outline.pool_tokens > 300
    constraint = place(index, (1, 4))
    check_walk(constraint, ids, paths_through(ids, 40))
    expected = reference.items_by_id(ids, range(origin, origin + len(ids)))
    assert index.items_batch(list(expected)) == list(expected.values())
    if origin == 2**32 - 300:
        model.check(model.search(constraint, beam_size=8), ids, 8)


@pytest.mark.slow
def test_the_state_is_a_loop_carry():
    constraint = place(sd.build_index([[3, 1, 2], [3, 1, 0], [4, 4, 4]], 8), (1, 2))

    @jax.jit
    def smallest(constraint):
        def step(state, _):
            tokens = constraint.mask(state).argmax(-1)
            return constraint.advance(state, tokens), tokens[0, 0]

        return jax.lax.scan(step, constraint.start(2), length=3)[1]

    assert smallest(constraint).tolist() == [3, 1, 0]


def test_bad_steps():
    constraint = place(sd.build_index([[1, 2]], 8), None)
    state = constraint.start(2, 3)
    with pytest.raises(ValueError, match=r"tokens must be integers \[2, 3\], not int32\[6\]"):
        constraint.advance(state, np.zeros(6, int))
    with pytest.raises(ValueError, match="position must be an integer from 0 to 1"):
        constraint.mask(state, position=2)
    with pytest.raises(ValueError, match="state must come from"):
        constraint.mask(state[0])
