"""Beam search against the plain Python one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import static_dist as sd
from static_dist import sharding
from tests.support import PathModel, catalog, collectives, make_mesh, path_step, place, slow


@functools.cache
def on_one_device(kind):
    ids, model = catalog(kind), PathModel(44, batch=8)
    index = sd.build_index(ids, 40, dense_levels=0 if kind == "few" else 1)
    result = jax.device_get(model.search(place(index, None), beam_size=6))
    model.check(result, ids, 6)
    return index, model, result


@pytest.mark.parametrize(
    "shape", [pytest.param((2, 4), marks=pytest.mark.exact), *slow((1, 1), (8, 1), (1, 8), (1, 3))]
)
@pytest.mark.parametrize("kind", ["skewed", *slow("uniform", "one prefix", "few")])
def test_every_mesh_gives_the_reference_to_the_bit(kind, shape):
    index, model, expected = on_one_device(kind)
    csr = index.outline.levels[1:]
    assert kind == "few" or any(level.mask_rows for level in csr), "the catalog should have wide rows"
    constraint = place(index, shape)
    compiled = model.compiled(constraint, beam_size=6)
    result = compiled(model.table, model.paths, constraint)
    jax.tree.map(np.testing.assert_array_equal, result, expected)
    exchanged = {operation for operation, dtype, _ in collectives(compiled.as_text()) if dtype == "u32"}
    both = {"all-gather", "reduce-scatter"}
    assert exchanged == {1: set(), 3: {"all-reduce"}, 4: both, 8: both}[shape[1]]


@pytest.mark.exact
@pytest.mark.slow
def test_scores_do_not_depend_on_how_many_logits_a_device_holds():
    index, model = sd.build_index(catalog("uniform", 2, 300), 300), PathModel(300, batch=8)
    alone, split = (model.search(place(index, shape), beam_size=5) for shape in (None, (8, 1)))
    np.testing.assert_array_equal(alone.scores, split.scores)


@pytest.mark.parametrize("normalize", ["allowed", *slow("vocab", "level")])
def test_offsets_widths_and_normalization(normalize):
    ids, model = catalog("skewed"), PathModel(170, batch=4)
    offsets, widths = [3, 43, 83, 130], [3, 9, 12, 5]
    result = model.search(
        place(sd.build_index(ids, 40), (2, 2)), beam_size=widths, offsets=offsets, normalize=normalize
    )
    model.check(result, ids, widths, offsets=offsets, normalize=normalize, vocab_size=40)


@pytest.mark.parametrize(
    ("length", "vocab_size", "dense_levels", "shape"),
    [
        (1, 1, None, None),
        (3, 300, 3, (1, 2)),  # 16-bit tokens, all dense
        (8, 2048, None, (1, 2)),  # chained and pooled tails
        (3, 70_000, 0, None),  # 32-bit tokens
        (40, 5, None, (1, 4)),  # the rolled loop
    ],
)
@pytest.mark.slow
def test_lengths_and_vocabularies(length, vocab_size, dense_levels, shape):
    ids, model = catalog("skewed", length, vocab_size, 200), PathModel(vocab_size + 2, batch=2)
    offsets = [level % 3 for level in range(length)]
    constraint = place(sd.build_index(ids, vocab_size, dense_levels=dense_levels), shape)
    model.check(model.search(constraint, beam_size=5, offsets=offsets), ids, 5, offsets=offsets)


@pytest.mark.slow
def test_a_rolled_loop_follows_widths_that_settle_late():
    ids, model, widths = catalog("skewed", 14, 3, 300), PathModel(3, batch=1), [2, 3, 4, 5, 6] + [7] * 9
    model.check(model.search(place(sd.build_index(ids, 3), None), beam_size=widths), ids, widths)


@pytest.mark.parametrize("batch", [1, 6])
@pytest.mark.slow
def test_a_batch_that_does_not_divide_is_not_padded(batch):
    ids, model = catalog("skewed", length=3), PathModel(40, batch)

    def step(table, paths, tokens, position):
        assert tokens.shape == (batch, 5)
        return path_step(table, paths, tokens, position)

    constraint = place(sd.build_index(ids, 40), (2, 4))
    model.check(
        sd.beam_search(step, model.table, model.paths, constraint, model.table[:batch], beam_size=5), ids, 5
    )


@pytest.mark.parametrize(
    ("shape", "names", "options", "widths"),
    [
        ((1, 4, 2), ("data", "beam", "index"), {}, 1024),
        ((2, 4), ("data", "index"), {"beam_axes": "index"}, [8, 6, 16]),
    ],
)
@pytest.mark.slow
def test_split_beams_merge_exactly(shape, names, options, widths):
    ids, model = catalog("uniform", 3, count=6000), PathModel(40, batch=shape[0])
    constraint = sharding.place(
        sd.build_index(ids, 40), make_mesh(*shape, names=names), copy_bytes=0, **options
    )
    compiled = model.compiled(constraint, beam_size=widths)
    result = compiled(model.table, model.paths, constraint)
    alone = model.search(place(sd.build_index(ids, 40), None), beam_size=widths)
    jax.tree.map(np.testing.assert_array_equal, result, alone)
    model.check(result, ids, widths)
    floats = [size for _, dtype, size in collectives(compiled.as_text()) if dtype == "f32"]
    assert 0 < max(floats) < np.max(widths) * 40, "scores are merged, but no logits are gathered"

    tied = sd.beam_search(
        path_step, 0 * model.table, model.paths, constraint, 0 * model.table[: shape[0]], beam_size=8
    )
    np.testing.assert_array_equal(tied.tokens[0], np.unique(ids, axis=0)[:8])


def test_a_callers_own_loop_over_the_public_steps():
    ids, model = catalog("skewed"), PathModel(41, batch=4)
    constraint, options = place(sd.build_index(ids, 40), (1, 4)), {"beam_size": 6, "offsets": [0, 1, 0, 1]}
    beams = sd.extend_beams(constraint, sd.start_beams(constraint, 4), model.table[:4], 0, **options)

    @jax.jit
    def grow(constraint, beams, paths, position):
        paths = jnp.take_along_axis(paths, beams.parents, axis=1)
        logits, paths = path_step(jnp.asarray(model.table), paths, beams.tokens, position)
        return sd.extend_beams(constraint, beams, logits, position, **options), paths

    paths = model.paths[:, None]
    for position in range(1, 4):
        assert not sd.finish_beams(constraint, beams).valid.any(), "half an ID is not a result"
        beams, paths = grow(constraint, beams, paths, position)
    model.check(sd.finish_beams(constraint, beams), ids, 6, offsets=options["offsets"])


def test_params_reach_step_untouched_and_a_second_search_does_not_compile():
    model, traces = PathModel(40, batch=2), []
    constraint = place(sd.build_index(catalog("few", length=2), 40), None)

    def step(params, paths, tokens, position):
        traces.append((params["name"], params["layers"], params["unhashable"]))
        logits, paths = path_step(params["table"], paths.reshape(tokens.shape), tokens, position)
        return logits, paths.ravel()

    params = {"table": model.table, "name": "toy", "layers": 2, "unhashable": {1}}
    for _ in range(2):
        sd.beam_search(
            step, params, model.paths, constraint, model.table[:2], beam_size=2, reorder=sd.make_reorder(0)
        )
    assert traces == [("toy", 2, {1})]


def zeros(*shape):
    return lambda params, cache, tokens, position: (jnp.zeros(shape), cache)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"step": zeros(6, 8)},
            r"step's logits must have the shape \[batch=2, beams=3, model vocabulary\], not \[6, 8\]",
        ),
        ({"step": zeros(2, 3, 7)}, "7 columns, too few for 8 codes"),
        ({"step": lambda *_: jnp.zeros((2, 3, 8))}, r"must return the pair \(logits, cache\)"),
        ({"step": lambda *_: (jnp.zeros((2, 3, 8), int), ())}, "must be floating point"),
        (
            {"step": lambda *_: (jnp.zeros((2, 3, 8)), jnp.zeros(6))},
            r"cache must have leaves \[batch=2, beams=3",
        ),
        ({"cache": {"n": np.int32(0)}}, r"cache\['n'\] has the shape \[\].*make_reorder"),
        ({"cache": np.zeros((4, 5)), "reorder": sd.make_reorder(1)}, "axis 1 .* is not batch=2 × beams long"),
        ({"first_logits": np.zeros(8)}, "first_logits must have the shape"),
        ({"beam_size": 0}, "beam_size must be an integer from 1 to 65,536"),
        ({"beam_size": 2.5}, "beam_size must be an integer"),
        ({"beam_size": [1, 2, 3]}, "one for each of the 2 levels"),
        ({"offsets": [0, 1]}, "too few for 8 codes at offset 1"),
        ({"offsets": -1}, "offsets must be an integer of at least 0"),
        ({"normalize": "all"}, "normalize must be one of vocab, level, allowed"),
        ({"constraint": sd.build_index([[1]])}, r"must come from sharding.place\(index\)"),
    ],
)
def test_bad_arguments(change, message):
    constraint = place(sd.build_index([[1, 2]], 8), None)
    arguments = {
        "step": zeros(2, 3, 8),
        "params": None,
        "cache": (),
        "constraint": constraint,
        "beam_size": 3,
    }
    with pytest.raises(ValueError, match=message):
        sd.beam_search(**arguments | {"first_logits": np.zeros((2, 8))} | change)
