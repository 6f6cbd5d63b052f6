"""The steps of training, on a mesh. Every device has the whole model, and its own rows of each batch.

With several processes, the first one reads and writes the output, and its clock is everyone's.
"""

import contextlib
import dataclasses
import functools
import hashlib
import math
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import broadcast_one_to_all
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from tqdm import tqdm

from static_dist._base import optional, progress_bar
from static_dist._index import Index
from static_dist._training import _network, _schedule
from static_dist._training._folder import Earlier, Output, Vocabulary, write_model
from static_dist._training._network import Shape, Weights
from static_dist._training._schedule import Progress, Schedule
from static_dist._training._sequences import ROW_ITEMS, Batches, Request, Sequences
from static_dist.retrieval import Retriever, evaluate

_WEIGHT_DECAY = 0.15
_VALIDATION_USERS = 1000
_VALIDATION_SHARE = 0.05  # of the users, at most
_VALIDATIONS = 5
_SECONDS_BETWEEN_VALIDATIONS = 120  # at least
_SECONDS_BETWEEN_SAVES = 15


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    index: Index
    sequences: Sequences
    output: Path
    minutes: float
    seed: int
    earlier: Earlier | None

    def __post_init__(self) -> None:
        if self.sequences.counts().max() < 2:
            raise ValueError(
                "no user has two known items to train on, so nothing says what comes next; check --user_column"
            )

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.index)

    @functools.cached_property
    def digest(self) -> str:
        """Of what must stay the same for a run to resume. The mesh, the minutes and the index's fields may change."""
        vocabulary = self.vocabulary
        earlier = self.earlier and self.earlier.digest
        parts = (self.sequences.digest(), vocabulary.names, vocabulary.trained_for, self.seed, earlier)
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def train(job: Job, mesh: Mesh) -> str | None:
    """Returns the closing message, in the first process."""
    output = Output(job.output, job.digest) if jax.process_index() == 0 else None
    with output.locked() if output else contextlib.nullcontext():
        if broadcast_one_to_all(np.bool_(output and output.is_finished(job.minutes))):
            return f"{job.output} is trained on just this already." if output else None
        rng = np.random.default_rng(job.seed)
        sequences, requests = _with_validation(job.sequences, rng)
        validation = list(requests)
        state = _State.first(job, mesh, output.load_state() if output else [], rng)
        done = state.done
        size = sum(weight.size for weight in state.weights.values())
        _tell(
            f"The model has {state.shape.layers} layers of width {state.shape.width}, and {size:,} weights."
        )
        if done.steps:
            _tell(f"Resuming at {done.share:.0%}, after {done.seconds / 60:.1f} minutes.")

        saved = validated = done
        with progress_bar(bool(output), "training", 100, "%", round(100 * done.share)) as bar:
            for loss in state.rounds(job, sequences):
                done = state.done
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                bar.update(round(100 * done.share) - bar.n)
                if output and (done.share == 1 or done.seconds - saved.seconds >= _SECONDS_BETWEEN_SAVES):
                    output.save_state(state.arrays())
                    saved = done
                is_due = (
                    int(_VALIDATIONS * done.share) > int(_VALIDATIONS * validated.share) and done.share < 1
                )
                if validation and is_due and done.seconds - validated.seconds >= _SECONDS_BETWEEN_VALIDATIONS:
                    _validate(job, state, validation)
                    validated = done
        recall = _validate(job, state, validation) if validation else None
        if not output:
            return None
        record = {"minutes": job.minutes, "steps": done.steps, "validation_recall@10": recall}
        output.finish(jax.device_get(state.weights), state.shape, job.vocabulary, record)
        return f"Trained {job.output}: {done.steps:,} steps in {done.seconds / 60:.1f} minutes."


def _with_validation(sequences: Sequences, rng: np.random.Generator) -> tuple[Sequences, Iterable[Request]]:
    """Only a few users' last items are held out, since the latest interactions teach the most."""
    able = np.flatnonzero(sequences.counts() >= 2)
    return sequences.hold_out(
        rng.permutation(able)[: min(_VALIDATION_USERS, int(_VALIDATION_SHARE * len(able)))]
    )


def _validate(job: Job, state: "_State", requests: list[Request]) -> float | None:
    """Recall@10, as `static-dist evaluate` would give it. None if all the targets have been removed."""
    if not any(job.index.ids_of_batch([request["target"] for request in requests])):
        return None
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), jax.device_get(state.weights), state.shape, job.vocabulary)
        retriever = Retriever(job.index, checkpoint=folder, config=state.mesh, batch_size=32)
        recall = evaluate(retriever, requests, search_error=False)["metrics"]["recall@10"]
    figures = "{mean:.4f} ({low:.4f} to {high:.4f})".format_map(recall)
    _tell(f"At {state.done.share:.0%}, Recall@10 is {figures} for {len(requests):,} validation users.")
    return recall["mean"]


def _tell(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message, file=sys.stderr)


@dataclasses.dataclass
class _State:
    """The weights and the optimizer's moments, on every device."""

    mesh: Mesh
    shape: Shape
    done: Progress
    weights: Weights
    moments: Any

    @classmethod
    def first(cls, job: Job, mesh: Mesh, stored: list[np.ndarray], rng: np.random.Generator) -> "_State":
        """`stored` is what `arrays` gave in an interrupted run, if there was one and this is the first process."""
        header = (
            stored[0] if stored else np.array([*dataclasses.astuple(_shape(job, mesh)), 0, 0, 0], np.float32)
        )
        width, layers, share, steps, seconds = broadcast_one_to_all(header).tolist()
        shape = Shape(int(width), int(layers))
        tokens = len(job.vocabulary.names)
        weights = job.earlier.weights if job.earlier else _network.initial_weights(shape, tokens, rng)
        arrays, structure = jax.tree.flatten((weights, _optimizer().init(weights)))
        arrays = broadcast_one_to_all(stored[1:] or jax.device_get(arrays))
        placed = jax.tree.unflatten(structure, [_placed(array, mesh) for array in arrays])
        return cls(mesh, shape, Progress(share, int(steps), seconds), *placed)

    def arrays(self) -> list[np.ndarray]:
        header = np.array([*dataclasses.astuple(self.shape), *dataclasses.astuple(self.done)], np.float32)
        return [header, *jax.device_get(jax.tree.leaves((self.weights, self.moments)))]

    def rounds(self, job: Job, sequences: Sequences) -> Iterator[float]:
        """Trains to the end of the schedule. After every few seconds it gives their mean loss."""
        mesh = self.mesh
        rows = _schedule.batch_rows(self.shape, mesh.size)
        goes_on = job.earlier is not None
        schedule = Schedule.of(
            self.shape, items=len(sequences), rows=rows, minutes=job.minutes, goes_on=goes_on
        )
        batches = Batches(sequences, rows, np.random.default_rng([job.seed, self.done.steps]))
        token_map = _placed(job.vocabulary.token_map, mesh)
        step_seconds = None
        while self.done.share < 1:
            shares = schedule.next_round(self.done, step_seconds)
            losses: list[jax.Array] = []
            began = time.perf_counter()
            for number, share in enumerate(shares.tolist(), self.done.steps):
                batch = batches.take(schedule.disorder(share))
                codes, starts = (_placed(part, mesh, mesh.axis_names) for part in batch)
                settings = (np.int32(number % ROW_ITEMS), np.float32(schedule.rate(share)))
                self.weights, self.moments, loss = _step(
                    self.weights, self.moments, token_map, codes, starts, *settings
                )
                if step_seconds is None and not losses:  # that one compiled
                    loss.block_until_ready()
                    began = time.perf_counter()
                jax.block_until_ready(losses[-1:])  # the host prepares one batch ahead
                losses.append(loss)
            mean = float(np.mean(jax.device_get(losses)))
            if not math.isfinite(mean):
                raise ValueError(f"the loss became {mean} at {self.done.share:.0%}; try another --seed")
            seconds = float(broadcast_one_to_all(np.float32(time.perf_counter() - began)))
            step_seconds = seconds / max(1, len(shares) - (step_seconds is None))
            self.done = Progress(
                float(shares[-1]), self.done.steps + len(shares), self.done.seconds + seconds
            )
            yield mean


def _shape(job: Job, mesh: Mesh) -> Shape:
    if job.earlier:
        return job.earlier.shape
    device = mesh.local_devices[0]
    chips = 1 if device.platform == "cpu" else mesh.size  # simulated devices share the cores
    operations = 60 * job.minutes * chips * _schedule.operations_per_second(device)
    return _schedule.choose_shape(len(job.sequences) * job.index.length, operations)


def _placed(array: np.ndarray, mesh: Mesh, split_by: tuple[str, ...] = ()) -> jax.Array:
    sharding = NamedSharding(mesh, PartitionSpec(split_by) if split_by else PartitionSpec())
    return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)


@functools.cache
def _optimizer() -> Any:
    """Muon for the layers' matrices and Adam for the rest, at a learning rate of 1."""
    optax = optional("optax", "train")
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    by_kind = {
        "matrix": optax.contrib.muon(
            1.0,
            weight_decay=_WEIGHT_DECAY,
            consistent_rms=0.2,
            muon_weight_dimension_numbers=lambda matrices: jax.tree.map(lambda _: axes, matrices),
        ),
        "embedding": optax.adamw(1.0, b2=0.99, weight_decay=_WEIGHT_DECAY),
        "norm": optax.adam(1.0, b2=0.99),
    }

    def kinds(weights: Weights) -> dict[str, str]:
        return {name: "norm" if "norm" in name else "matrix" for name in weights} | {
            _network.EMBEDDING: "embedding"
        }

    return optax.chain(optax.clip_by_global_norm(4.0), optax.partition(by_kind, kinds))


@functools.partial(jax.jit, donate_argnums=(0, 1))
def _step(
    weights: Weights,
    moments: Any,
    token_map: jax.Array,
    codes: jax.Array,
    starts: jax.Array,
    place: jax.Array,
    rate: jax.Array,
) -> tuple[Weights, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(_network.loss)(weights, token_map, codes, starts, place)
    changes, moments = _optimizer().update(gradients, moments, weights)
    return jax.tree.map(lambda weight, change: weight + rate * change, weights, changes), moments, loss
