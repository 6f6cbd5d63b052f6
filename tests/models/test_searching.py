"""Searches over a checkpoint, beside plain ones over a model in NumPy. Nothing here needs PyTorch."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import static_dist as sd
from static_dist import grammar, models, sharding
from static_dist._search import NoConstraint
from static_dist.models import _weights
from tests import checkpoints, support
from tests.checkpoints import CODES, LENGTH, PROMPTS
from tests.models import running

IDS = checkpoints.catalog()
INDEX = sd.build_index(IDS, CODES)
AXES = ("data", "index", "model")


def expected(folder, ids, table, beam_size, **options):
    reference = checkpoints.NumpyLlama(folder)
    return [
        checkpoints.beam_search(reference, prompt, ids, table, beam_size, **options) for prompt in PROMPTS
    ]


@pytest.mark.parametrize(
    ("beam_size", "normalize"),
    [
        pytest.param(5, "vocab", marks=pytest.mark.exact),
        ((3, 9, 4, 6), "level"),  # the cache widens, and the beams then narrow
        pytest.param(70, "allowed", marks=pytest.mark.slow),  # more beams than IDs
    ],
)
def test_prompts_of_mixed_lengths(folder, checkpoint, beam_size, normalize):
    table = checkpoints.token_map(folder)
    result = running.search(
        checkpoint, sharding.place(INDEX), table, beam_size=beam_size, normalize=normalize
    )
    running.assert_found(result, expected(folder, IDS, table, beam_size, normalize=normalize))


def test_a_tail_takes_one_call_with_codes_at_offsets(folder, checkpoint):
    ids = np.random.default_rng(0).integers(0, 8, (6, 6))
    ids[:, :2] = [[0, 0], [0, 1], [1, 0], [2, 5], [2, 6], [7, 7]]
    offsets = [3, 11, 19, 27, 35, 3]
    options = {"beam_size": 4, "normalize": "level"}
    result = running.search(
        checkpoint, sharding.place(sd.build_index(ids, 8)), None, offsets=offsets, **options
    )
    running.assert_found(result, expected(folder, ids, np.add.outer(offsets, np.arange(8)), **options))
    assert result.model_calls == 2


@pytest.mark.parametrize(
    "options", [{"seed": 0, "num_samples": 3}, pytest.param({"beam_size": 3}, marks=pytest.mark.slow)]
)
def test_long_outputs_of_a_grammar(tmp_path, tokenizer_file, options):
    folder = checkpoints.write_with_numpy(tmp_path, np.arange(300)[:, None])
    pattern = grammar.from_regex("[a-c]{200}[0-9]{0,20}", tokenizer_file, max_length=256)
    result = running.search(models.load_checkpoint(folder), pattern, None, PROMPTS[:2], **options)
    assert result.valid.all() and result.lengths.min() > 64
    reference = checkpoints.NumpyLlama(folder)
    identity = np.tile(np.arange(pattern.vocab_size), (pattern.length, 1))
    for request, beam in np.ndindex(result.scores.shape):
        output = result.tokens[request, beam, : result.lengths[request, beam] + 1]
        score = checkpoints.teacher_forced_score(reference, PROMPTS[request], output, identity)
        assert result.scores[request, beam] == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize(
    ("shape", "kind", "normalize"),
    [
        ((1, 2, 4), AxisType.Auto, "vocab"),  # 4 divides neither the 6 heads nor the 3 groups
        # 3 divides them, but not the feed-forward layer
        pytest.param((2, 1, 3), AxisType.Explicit, "level", marks=pytest.mark.slow),
        pytest.param((2, 4, 1), AxisType.Auto, "vocab", marks=pytest.mark.slow),
        pytest.param((2, 1, 4), AxisType.Explicit, "vocab", marks=pytest.mark.slow),
    ],
)
def test_on_a_mesh_only_activations_travel(folder, monkeypatch, shape, kind, normalize):
    monkeypatch.setattr(_weights, "_UNSTACKED_ELEMENTS", 48 * 48)  # so some are stacked, and some are not
    mesh = support.make_mesh(*shape, names=AXES, types=(kind,) * 3)
    checkpoint = models.load_checkpoint(folder, mesh=mesh)
    assert isinstance(checkpoint.params["layers"]["attention"], tuple)
    table = checkpoints.token_map(folder)
    constraint = sharding.place(INDEX, mesh, copy_bytes=0)
    options = {"beam_size": 3, "normalize": normalize}
    program, arguments = running.compiled(checkpoint, constraint, table, mesh=mesh, **options)
    running.assert_found(jax.device_get(program(*arguments)), expected(folder, IDS, table, **options))
    gathered = [
        line.partition("all-gather")[0] for line in program.as_text().splitlines() if " all-gather(" in line
    ]
    assert " all-reduce(" in program.as_text()
    matrices = (
        "[48,48]",
        "96,48]",
        "[4,24,48]",
        "80,48]",
        "[4,20,48]",
        "[48,40]",
        f"[{len(checkpoint.params['embedding'])},48]",
    )
    assert not [line for line in gathered if any(matrix in line for matrix in matrices)]


def test_the_prompt_is_held_once_and_reordering_moves_no_keys(folder, checkpoint):
    model = checkpoint.model(INDEX, token_map=checkpoints.token_map(folder), normalize="allowed")
    assert model.token_map is None
    prompts, lengths = checkpoints.padded([*PROMPTS[:3], []])  # an empty prompt fills up a batch
    logits, shared, cache = model.prefill(model.params, prompts, lengths)
    assert logits.shape == (4, CODES) and np.isfinite(logits).all()
    assert shared.context.prefix.keys.shape == (2, 4, 3, prompts.shape[1], 8)
    with pytest.raises(ValueError, match=r"reorder=model\.reorder"):
        model.step(shared, cache, np.zeros((4, 3), np.int32), 1)
    cache = model.reorder(cache, np.zeros((4, 3), np.int32))
    moved = model.reorder(cache, np.array([[2, 0, 0]] * 4, np.int32))
    assert moved.keys is cache.keys and moved.values is cache.values
    assert moved.ancestors.shape == (4, 3, LENGTH - 1)


def test_a_second_model_does_not_compile_the_search_again(checkpoint):
    first, second = (checkpoint.model(INDEX, offsets=offset) for offset in (1, 2))
    assert (first.step, first.step_many, first.reorder) == (second.step, second.step_many, second.reorder)


def test_memory_is_linear_in_the_prompt(checkpoint):
    def scratch_bytes(width):
        prefill = jax.jit(lambda *arguments: checkpoint.model(INDEX).prefill(*arguments)[0])
        lowered = prefill.lower(checkpoint.params, *checkpoints.padded([[1] * width]))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 4.5 * scratch_bytes(2048)


def test_training_through_the_logits_lowers_the_loss(folder, monkeypatch):
    monkeypatch.setattr(_weights, "_UNSTACKED_ELEMENTS", 48 * 48)
    checkpoint = models.load_checkpoint(folder)
    outputs = checkpoints.token_map(folder)[np.arange(LENGTH), IDS[:4]]

    @jax.jit
    @jax.value_and_grad
    def loss(params):
        logits = checkpoint.logits(params, *checkpoints.padded(PROMPTS), outputs)
        return -jax.numpy.take_along_axis(jax.nn.log_softmax(logits), outputs[..., None], -1).sum()

    before, gradients = loss(checkpoint.params)
    reference = checkpoints.NumpyLlama(folder)
    table = checkpoints.token_map(folder)
    scores = [
        checkpoints.teacher_forced_score(reference, *pair, table) for pair in zip(PROMPTS, IDS, strict=False)
    ]
    assert before == pytest.approx(-sum(scores), abs=1e-3)
    rate = 1e-5
    after, _ = loss(
        jax.tree.map(lambda w, g: np.asarray(w) - rate * np.asarray(g), checkpoint.params, gradients)
    )
    promised = rate * sum((np.asarray(g) ** 2).sum() for g in jax.tree.leaves(gradients))
    assert before - after == pytest.approx(promised, rel=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token_map": np.arange(CODES)[None] + 500}, "token 511.*resize_token_embeddings"),
        ({"token_map": np.zeros((2, 2), int)}, "token_map must be"),
        ({"token_map": np.arange(CODES)[None], "offsets": 3}, "not both"),
        ({"normalize": "codes"}, "normalize must be"),
    ],
)
def test_bad_options_are_refused(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.model(INDEX, **options)


@pytest.mark.parametrize(
    ("prompts", "lengths", "outputs", "message"),
    [
        ([[1, 2]], [2, 2], [[1]], "lengths must be 1 integers"),
        ([[1.0, 2.0]], [2], [[1]], "prompts must be integers"),
        ([[1, 2]], [2], [1], "outputs must"),
        ([[1, 2]], [2], [[1], [2]], "outputs must"),
        ([[1, 999]], [2], [[1]], "prompts have the token 999"),
        ([[1, 2]], [2], [[999, 1]], "outputs have the token 999"),
        ([[1, 2]], [3], [[1]], "lengths must be from 0 to the prompts' width, 2"),
    ],
)
def test_bad_inputs_are_refused(checkpoint, prompts, lengths, outputs, message):
    with pytest.raises(ValueError, match=message):
        checkpoint.logits(checkpoint.params, prompts, lengths, outputs)


@pytest.mark.parametrize("normalize", ["level", "allowed"])
def test_a_model_for_the_codes_alone_is_not_searched_over_the_vocabulary(checkpoint, normalize):
    constraint = support.place(sd.build_index([[0, 1], [1, 0]]), None)
    model = checkpoint.model(constraint, offsets=[30, 40], normalize=normalize)
    logits, shared, cache = jax.eval_shape(model.prefill, model.params, *checkpoints.padded([[5]]))
    arguments = (model.step, shared, cache, constraint, logits)
    for search, options in [
        (sd.beam_search, {"beam_size": 2}),
        (sd.sample, {"key": 0}),
        (sd.score, {"ids": [[[0, 1]]]}),
    ]:
        with pytest.raises(ValueError, match="the same normalize"):
            search(*arguments, reorder=model.reorder, **options)


@pytest.mark.slow
def test_a_long_output_is_scored_as_one_pass_scores_it(tmp_path):
    """Its cache is read in growing stretches."""
    folder = checkpoints.write_with_numpy(tmp_path)
    checkpoint = models.load_checkpoint(folder)
    outputs = np.random.default_rng(0).integers(0, checkpoint.vocab_size, (2, 140))
    model = checkpoint.model(NoConstraint(checkpoint.vocab_size, 140))
    logits, params, cache = jax.jit(model.prefill)(model.params, *checkpoints.padded([[5, 6]]))
    result = sd.score(model.step, params, cache, None, logits, outputs[None], reorder=model.reorder)
    whole = checkpoints.logits_after(checkpoints.NumpyLlama(folder), [5, 6], outputs)[:, :-1]
    expected = np.take_along_axis(np.asarray(jax.nn.log_softmax(whole)), outputs[..., None], -1)[..., 0]
    np.testing.assert_allclose(result.token_log_probs[0], expected, atol=1e-3)
