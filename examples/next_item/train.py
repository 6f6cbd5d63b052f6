"""Trains the recommender, and leaves a checkpoint, an index and held-out requests in a folder."""

import argparse
import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers

from examples.next_item import batches, data, untrained
from static_dist.models import Checkpoint, load_checkpoint
from static_dist.retrieval import Retriever, evaluate

# A batch holds sequences of one length, so a step takes the gradients of several.
_BATCHES_PER_STEP = 3
_ITEMS_PER_BATCH = 264
_WARM_UP = 0.02  # the share of the steps in which the learning rate rises


def loss(params: optax.Params, tokens: jax.Array, *, checkpoint: Checkpoint, start_token: int) -> jax.Array:
    """The mean cross-entropy of all tokens. The prompt is the start token alone, so every item is a target."""
    prompts = np.full((len(tokens), 1), start_token)
    logits = checkpoint.logits(params, prompts, np.ones(len(tokens), int), tokens)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(tokens, 0))
    return losses.mean(where=tokens != batches.PADDING)


def is_layer_matrix(params: optax.Params) -> optax.Params:
    """Whatever the platform, these have their inputs on the last axis and their outputs on the one before."""
    return jax.tree.map_with_path(lambda path, _: "layers" in str(path) and "norm" not in str(path), params)


def with_dropout(params: optax.Params, key: jax.Array, rate: float) -> optax.Params:
    """The models have no dropout. Zeroing a matrix's columns drops the same inputs for a whole batch."""
    weights, structure = jax.tree.flatten(params)
    keys = structure.unflatten(jax.random.split(key, len(weights)))

    def dropped(weight: jax.Array, key: jax.Array, is_matrix: bool) -> jax.Array:
        if not is_matrix:
            return weight
        kept = jax.random.bernoulli(key, 1 - rate, (*weight.shape[:-2], 1, weight.shape[-1]))
        return weight * kept / (1 - rate)

    return jax.tree.map(dropped, params, keys, is_layer_matrix(params))


def falling_rate(peak: float, steps: int) -> optax.Schedule:
    warm_up = int(_WARM_UP * steps)
    rising = optax.linear_schedule(0, peak, warm_up)
    return optax.join_schedules([rising, optax.linear_schedule(peak, 0, steps - warm_up)], [warm_up])


def make_optimizer(
    params: optax.Params, rate: optax.Schedule, weight_decay: float
) -> optax.GradientTransformation:
    """Muon for the layers' matrices, and Adam for the rest."""

    def optimizer_of(path: jax.tree_util.KeyPath, is_matrix: bool) -> str:
        return "matrices" if is_matrix else "norms" if "norm" in str(path) else "embedding"

    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    by_kind = {
        "matrices": optax.contrib.muon(
            rate,
            weight_decay=weight_decay,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda matrices: jax.tree.map(lambda _: axes, matrices),
        ),
        "embedding": optax.adamw(rate, b2=0.99, weight_decay=weight_decay),
        "norms": optax.adam(rate, b2=0.99),
    }
    labels = jax.tree.map_with_path(optimizer_of, is_layer_matrix(params))
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(by_kind, labels))


class Trainer:
    """Trains the checkpoint in a folder, which each stage reads and writes."""

    def __init__(self, folder: data.Folder, reviews: data.Reviews, flags: argparse.Namespace):
        self._folder = folder
        self._reviews = reviews
        self._flags = flags
        tokenizer = tokenizers.Tokenizer.from_file(str(folder.checkpoint / "tokenizer.json"))
        self._start_token = tokenizer.token_to_id(untrained.START)
        self._tokens = {
            item: [tokenizer.token_to_id(name) for name in names] for item, names in reviews.spellings.items()
        }

    def first_stage(self, rng: np.random.Generator) -> int:
        """Trains on what precedes the validation items, and returns the number of steps that it left for `refit`."""
        flags = self._flags
        epochs = itertools.islice(self._epochs(self._reviews.for_training, rng), flags.epochs)
        all_batches = list(itertools.chain.from_iterable(epochs))
        steps = len(all_batches) // _BATCHES_PER_STEP
        steps_left = int(flags.refit_share * steps)
        stage = self._run(
            all_batches[: (steps - steps_left) * _BATCHES_PER_STEP],
            rate=falling_rate(flags.learning_rate, steps),
            dropout=flags.dropout,
        )
        validation = self._reviews.requests("validation")[: flags.validation_users]
        for progress in stage:
            retriever = Retriever(self._folder.index, checkpoint=self._folder.checkpoint, batch_size=32)
            recall = evaluate(retriever, validation, k=10, search_error=False)["metrics"]["recall@10"]["mean"]
            print(f"{progress}, validation Recall@10 {recall:.4f}", flush=True)
        return steps_left

    def refit(self, steps: int) -> None:
        """Finishes on each user's latest items but the test item. That leaves nothing to validate on."""
        flags = self._flags
        epochs = self._epochs(self._reviews.for_refitting, np.random.default_rng(flags.seed + 1))
        all_batches = list(itertools.islice(itertools.chain.from_iterable(epochs), steps * _BATCHES_PER_STEP))
        rate = falling_rate(flags.refit_share * flags.learning_rate, steps)
        for progress in self._run(all_batches, rate=rate, dropout=0):
            print(f"refit {progress}", flush=True)

    def _epochs(self, sequences: list[list[int]], rng: np.random.Generator) -> Iterator[list[np.ndarray]]:
        while True:
            epoch = batches.one_epoch(
                sequences,
                self._tokens,
                items_per_batch=_ITEMS_PER_BATCH,
                drop_rate=self._flags.item_drop_rate,
                rng=rng,
            )
            if not epoch:
                raise ValueError(f"the reviews are too few to fill a batch of {_ITEMS_PER_BATCH} items")
            yield epoch

    def _run(self, all_batches: list[np.ndarray], *, rate: optax.Schedule, dropout: float) -> Iterator[str]:
        """Saves the checkpoint a few times on the way, and at the end. Each time it says how far it is."""
        checkpoint = load_checkpoint(self._folder.checkpoint)
        optimizer = make_optimizer(checkpoint.params, rate, self._flags.weight_decay)

        @jax.jit
        @jax.value_and_grad
        def loss_and_gradient(params: optax.Params, batch: jax.Array, number: int) -> jax.Array:
            if dropout:
                params = with_dropout(
                    params, jax.random.fold_in(jax.random.key(self._flags.seed), number), dropout
                )
            return loss(params, batch, checkpoint=checkpoint, start_token=self._start_token)

        @jax.jit
        def update(params: optax.Params, state: optax.OptState, gradients: list[optax.Params]) -> tuple:
            mean = jax.tree.map(lambda *parts: sum(parts) / len(parts), *gradients)
            changes, state = optimizer.update(mean, state, params)
            return optax.apply_updates(params, changes), state

        params = checkpoint.params
        state = optimizer.init(params)
        steps = len(all_batches) // _BATCHES_PER_STEP
        for part in np.array_split(np.arange(steps), min(steps, self._flags.saves)):
            losses = []
            for step in part.tolist():
                numbers = range(step * _BATCHES_PER_STEP, (step + 1) * _BATCHES_PER_STEP)
                results = [loss_and_gradient(params, all_batches[number], number) for number in numbers]
                params, state = update(params, state, [gradient for _, gradient in results])
                losses += [float(value) for value, _ in results]
            checkpoint.save(params, self._folder.checkpoint)
            yield f"step {part[-1] + 1} of {steps}: training loss {np.mean(losses):.3f}"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--interactions", required=True, help="Parquet, with the columns user, position and item")
    add("--items", required=True, help="Parquet, with the columns item and semantic_id")
    add("--folder", required=True, type=Path, help="for the results, which replace earlier ones")
    add("--layers", type=int, default=3, help="of the model")
    add("--width", type=int, default=128, help="of the model: a multiple of 32")
    add("--epochs", type=int, default=24, help="as many steps as these take are shared by both stages")
    add(
        "--refit_share",
        type=float,
        default=0.4,
        help="the share of the steps, at the end, that see validation items",
    )
    add("--learning_rate", type=float, default=0.006, help="at its peak")
    add("--weight_decay", type=float, default=0.2, help="of all but the norms")
    add("--dropout", type=float, default=0.05, help="in the first stage")
    add("--item_drop_rate", type=float, default=0.1, help="the share of the reviews that an epoch leaves out")
    add("--saves", type=int, default=3, help="in each stage; the first stage validates after each")
    add("--validation_users", type=int, default=3000, help="how many users that looks at")
    add("--seed", type=int, default=0, help="for the weights, the batches and dropout")
    return parser


def main() -> None:
    parser = make_parser()
    flags = parser.parse_args()
    if not 0 <= flags.refit_share < 1:
        parser.error("--refit_share must be at least 0, and less than 1")
    began = time.monotonic()
    rng = np.random.default_rng(flags.seed)
    folder = data.Folder(flags.folder)
    reviews = data.prepare(flags.interactions, flags.items, folder)
    tokenizer = untrained.write_tokenizer(folder.checkpoint, itertools.chain(*reviews.spellings.values()))
    untrained.write_model(folder.checkpoint, tokenizer, layers=flags.layers, width=flags.width, rng=rng)
    trainer = Trainer(folder, reviews, flags)
    if steps_left := trainer.first_stage(rng):
        trainer.refit(steps_left)
    print(f"Trained {folder.checkpoint} in {(time.monotonic() - began) / 60:.1f} minutes.")


if __name__ == "__main__":
    main()
