"""What is held out, what a batch holds, the schedule, and the loss against the model that a search runs."""

import collections
import itertools

import jax
import numpy as np
import pytest

import static_dist as sd
from static_dist._catalog import Interactions
from static_dist._training import Sequences, _folder, _network, _schedule
from static_dist._training._sequences import ROW_ITEMS, Batches
from static_dist.models import load_checkpoint

INDEX = sd.build_index([[item // 20, item % 20] for item in range(400)])


def sequences_of(by_user, index=INDEX):
    item_ids = list(dict.fromkeys(str(item) for items in by_user for item in items))
    users = np.repeat(np.arange(len(by_user)), [len(items) for items in by_user])
    items = np.array([item_ids.index(str(item)) for items in by_user for item in items])
    return Sequences.of(Interactions(users, items, [f"u{n}" for n in range(len(by_user))], item_ids), index)


def test_the_last_known_item_is_held_out():
    sequences = sequences_of([[1, 2, 3, "x"], ["y"], [4], [5, 999, 6]], INDEX.update(remove=[2]))
    rest, requests = sequences.hold_out(np.arange(4))
    assert [rest.item_ids[item] for item in rest.items] == [1, 2, 5]
    assert list(requests) == [
        {"id": "u0", "history": [1, 2], "target": 3},
        {"id": "u3", "history": [5], "target": 6},
    ]


def test_what_cannot_be_trained_on():
    with pytest.raises(
        ValueError, match="none of the interactions' items is in the index: they are like 'x'"
    ):
        sequences_of([["x", "y"]])
    with pytest.raises(ValueError, match="IDs of one length"):
        sequences_of([[0, 1]], sd.build_index([[1], [1, 2]], end_token=0))


@pytest.mark.parametrize("disorder", [0, 1])
def test_a_sequence_holds_one_users_items(disorder):
    by_user = [list(range(40 * user, 40 * user + count)) for user, count in enumerate([1, 2, 40, 7, 17, 5])]
    batches = Batches(sequences_of(by_user), 3, np.random.default_rng(0))
    counts = collections.Counter()
    steps = []
    for _ in range(150):
        codes, starts = batches.take(disorder)
        assert starts[:, 0].all()
        items = (codes @ [20, 1]).ravel()
        counts.update(items.tolist())
        for sequence in np.split(items, np.flatnonzero(starts)[1:]):
            assert len(set(sequence // 40)) == 1 and len(set(sequence)) == len(sequence)
            steps += np.diff(sequence).tolist()
    assert sorted(counts) == list(itertools.chain(*by_user)) and min(counts.values()) > 0.8 * max(
        counts.values()
    )
    assert (min(steps) > 0) == (disorder == 0)


@pytest.mark.parametrize(
    ("step_seconds", "steps", "seconds"), [(0.01, 1000, 10), (0.5, 120, 60), (100, 3, 300)]
)
def test_the_schedule_ends_at_the_last_step_or_second(step_seconds, steps, seconds):
    schedule = _schedule.Schedule(steps=1000, seconds=60, peak_rate=1)
    done = _schedule.Progress()
    while done.share < 1:
        shares = schedule.next_round(done, step_seconds if done.steps else None)
        done = _schedule.Progress(
            shares[-1], done.steps + len(shares), done.seconds + len(shares) * step_seconds
        )
    assert done.steps == pytest.approx(steps, abs=1) and done.seconds == pytest.approx(seconds, abs=0.6)
    assert schedule.rate(done.share) == schedule.disorder(done.share) == 0


def test_the_model_grows_with_both_the_data_and_the_time():
    def width(tokens, operations):
        return _schedule.choose_shape(tokens, operations).width

    assert width(1e4, 1e18) == width(1e9, 1e11) < width(1e6, 1e15) < width(1e9, 1e15) < width(1e9, 1e18)


@pytest.mark.slow
def test_the_loss_is_that_of_the_saved_model(tmp_path):
    rng = np.random.default_rng(0)
    shape = _network.Shape(64, 2)
    vocabulary = _folder.Vocabulary.of(INDEX)
    weights = _network.initial_weights(shape, len(vocabulary.names), rng)
    weights = {name: rng.normal(values, 0.2).astype(np.float32) for name, values in weights.items()}
    codes = rng.integers(0, 20, (2, ROW_ITEMS, 2))
    starts = np.isin(np.arange(2 * ROW_ITEMS), [0, 5, 6, ROW_ITEMS]).reshape(2, -1)
    loss = jax.jit(_network.loss)
    ours = np.mean([loss(weights, vocabulary.token_map, codes, starts, place) for place in range(ROW_ITEMS)])

    _folder.write_model(tmp_path, weights, shape, vocabulary)
    checkpoint = load_checkpoint(tmp_path)
    total = 0
    for sequence in np.split(codes.reshape(-1, 2), np.flatnonzero(starts)[1:]):
        tokens = vocabulary.token_map[[0, 1], sequence].ravel()
        padded = np.resize(tokens, (1, 2 * ROW_ITEMS))
        [logits] = checkpoint.logits(checkpoint.params, [[_network.START]], [1], padded)
        total -= np.asarray(jax.nn.log_softmax(logits))[np.arange(len(tokens)), tokens].sum()
    assert ours == pytest.approx(total / starts.size, rel=1e-4)
