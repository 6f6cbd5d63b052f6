"""Runs a checkpoint with transformers and PyTorch, under `static_dist.hf`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist._base import optional
from static_dist._search import SearchResult
from static_dist.retrieval._batching import Batch
from static_dist.retrieval.backends._backend import IdScores, Searched, scoring_options

if TYPE_CHECKING:
    import transformers


class TorchBackend:
    def __init__(
        self, model: "transformers.PreTrainedModel", options: Mapping[str, Any], decoder_prefix: Sequence[int]
    ):
        """`options` are the task's, and the tokens of the codes."""
        self._model = model
        self._options = {**options, "decoder_prefix": decoder_prefix or None}

    def search(self, batch: Batch, searched: Searched) -> SearchResult:
        hf = optional("static_dist.hf", "torch")
        inputs = (self._model, searched.constraint, *_prompts_and_mask(batch))
        options = dict(self._options)
        if batch.compiled_beam:
            return hf.beam_search(
                *inputs, beam_size=batch.compiled_beam, narrow_to=batch.beam_widths(), **options
            )
        key = jax.random.key(np.uint32(options.pop("seed")))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.numbers())
        return hf.sample(*inputs, key=keys, **options)

    def score(self, batch: Batch, searched: Searched) -> list[IdScores]:
        hf = optional("static_dist.hf", "torch")
        # `hf.score` splits the sequences into equal groups. Whole groups keep their shape the same for any list.
        group = max(1, hf.MOST_TOKENS_A_GROUP // batch.requests[0].to_score.shape[1])
        result = hf.score(
            self._model,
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
