"""Runs a checkpoint with transformers and PyTorch, under `static_dist.hf`."""

import contextlib
import itertools
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist._base import PromptCounters, count_pages, optional
from static_dist._search import SearchResult
from static_dist.retrieval._batching import Batch, PassShape, ReadyRequest
from static_dist.retrieval.backends._backend import IdScores, Searched, scoring_options

if TYPE_CHECKING:
    import transformers


class CachedModel:
    """A model with its `PromptCache`."""

    pass_shapes: Sequence[PassShape] = ()

    def __init__(self, model: "transformers.PreTrainedModel", budget: int | None, longest: int):
        hf = optional("static_dist.hf", "torch")
        self.is_shared = budget != 0
        self._states = hf.PromptStates(model, budget, longest)
        self._model = hf.WithPromptCache(model, self._states)
        self._lock = threading.Lock()

    def counters(self) -> PromptCounters:
        return self._states.counters()

    def clear(self) -> None:
        with self._lock:
            self._states.clear()

    def choose_rows(self, batch: Batch) -> Sequence[int]:
        return ()

    def count_held(self, requests: Sequence[ReadyRequest], most_a_lane: int) -> int:
        totals = itertools.accumulate(count_pages(len(ready.tokens)) for ready in requests)
        return sum(total <= self._states.capacity for total in totals)

    @contextlib.contextmanager
    def for_batch(self, batch: Batch) -> Iterator[Any]:
        """What `static_dist.hf` takes as the model."""
        with self._lock:
            self._states.owners = [None if self.is_shared else ready.number for ready in batch.requests]
            yield self._model


class TorchBackend:
    compiles_ahead = False

    def __init__(self, model: CachedModel, options: Mapping[str, Any], decoder_prefix: Sequence[int]):
        """`options` are the task's, and the tokens of the codes."""
        self._model = model
        self.programs: Hashable = object()
        self._options = {**options, "decoder_prefix": decoder_prefix or None}

    def search(self, batch: Batch, searched: Searched) -> SearchResult:
        hf = optional("static_dist.hf", "torch")
        inputs = (searched.constraint, *_prompts_and_mask(batch))
        options = dict(self._options)
        with self._model.for_batch(batch) as model:
            if batch.compiled_beam:
                widths = batch.beam_widths()
                return hf.beam_search(
                    model, *inputs, beam_size=batch.compiled_beam, narrow_to=widths, **options
                )
            key = jax.random.key(np.uint32(options.pop("seed")))
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.numbers())
            return hf.sample(model, *inputs, key=keys, **options)

    def score(self, batch: Batch, searched: Searched) -> list[IdScores]:
        hf = optional("static_dist.hf", "torch")
        # `hf.score` splits the sequences into equal groups. Whole groups keep their shape the same for any list.
        group = max(1, hf.MOST_TOKENS_A_GROUP // batch.requests[0].to_score.shape[1])
        with self._model.for_batch(batch) as model:
            result = hf.score(
                model,
                searched.constraint,
                *_prompts_and_mask(batch),
                ids=batch.sequences(group),
                decoder_prefix=self._options["decoder_prefix"],
                **scoring_options(self._options, searched.constraint),
            )
        return [IdScores.of(jax.device_get(result))]

    def compile(self, batch: Batch, searched: Searched) -> None:
        """The JAX programs between the model's calls are all compiled by the first batch of a shape, as it runs."""


def _prompts_and_mask(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    lengths = batch.lengths()
    return batch.prompts()[:, : lengths.max()], np.arange(lengths.max()) < lengths[:, None]


def check_mesh(mesh: Mesh) -> None:
    if mesh.is_multi_process:
        raise ValueError("the torch backend runs in one process; for several, use the jax backend")
    if mesh.shape.get("model", 1) > 1:
        raise ValueError("the torch backend cannot split weights over a model axis; use the jax backend")
