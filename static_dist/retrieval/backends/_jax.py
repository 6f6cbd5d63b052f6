"""Runs a `Model` and the search, or the scoring, as one program on a mesh."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from static_dist._constraint import Constraint
from static_dist._search import Model, SearchResult, score_prompts, search_prompts
from static_dist.retrieval._batching import Batch, Work
from static_dist.retrieval.backends._backend import (
    IdScores,
    Searched,
    as_argument,
    request_axes,
    scoring_options,
    shared_program,
    spread,
)
from static_dist.retrieval.backends._prompt_pool import PromptPool

# Sequences are scored in chunks, by a loop that stops after the last one in use. So one program serves any list,
# a short list costs one chunk, and the prompt runs once a call.
_IDS_A_CHUNK = 32
_TEXTS_A_CHUNK = 8
_SEQUENCES_A_CALL = 1024


class JaxBackend:
    compiles_ahead = True

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        options: Mapping[str, Any],
        text_model: Model | None = None,
        pool: PromptPool | None = None,
        programs: Hashable = None,
    ):
        """`text_model` has the same weights, and gives every token's logits. With a `pool`, both take its pages.

        `programs` stands for all that the functions of both depend on, if that is known.
        """
        self.programs: Hashable = (programs or object(), mesh, repr(options))
        self._pool = pool
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._by_request = NamedSharding(mesh, PartitionSpec(request_axes(mesh)))
        self._params = jax.tree.map(self._on_mesh, model.params)
        model = dataclasses.replace(model, params=None)
        search = jax.jit(
            functools.partial(search_prompts, model, **options),
            static_argnames=("needed_codes", "beam_size"),
            out_shardings=self._everywhere,
        )
        # One token a call lets the scoring of texts stop after the longest, which is mostly short.
        text_model = dataclasses.replace(text_model or model, params=None, step_many=None)
        score = jax.jit(
            functools.partial(_score_in_chunks, model, text_model, options),
            static_argnames="needed_codes",
            out_shardings=self._everywhere,
        )
        self._search = shared_program((self.programs, "search"), search)
        self._score = shared_program((self.programs, "score"), score)

    def search(self, batch: Batch, searched: Searched) -> SearchResult:
        with self._prompts(batch) as prompts:
            return self._search(prompts=prompts, **self._search_arguments(batch, searched))

    def score(self, batch: Batch, searched: Searched) -> list[IdScores]:
        parts: list[IdScores] = []
        with self._prompts(batch) as prompts:
            for arguments in self._score_arguments(batch, searched):
                jax.block_until_ready(parts[-1:])  # two programs never run at once
                parts.append(self._score(prompts=prompts, **arguments))
        return parts

    def compile(self, batch: Batch, searched: Searched) -> None:
        prompts = self._pool.compile(batch) if self._pool else as_argument(batch.prompts(), self._by_request)
        if batch.work is Work.SEARCH:
            self._search.lower(prompts=prompts, **self._search_arguments(batch, searched)).compile()
        else:
            self._score.lower(prompts=prompts, **next(self._score_arguments(batch, searched))).compile()

    def _prompts(self, batch: Batch) -> contextlib.AbstractContextManager[Any]:
        """What the model's `prefill` takes."""
        if self._pool:
            return self._pool.holding(batch)
        return contextlib.nullcontext(as_argument(batch.prompts(), self._by_request))

    def _arguments(self, batch: Batch, searched: Searched) -> dict[str, Any]:
        return {
            "params": self._params,
            "constraint": searched.constraint,
            "lengths": as_argument(batch.lengths(), self._by_request),
            "needed_codes": searched.needed_codes,
        }

    def _search_arguments(self, batch: Batch, searched: Searched) -> dict[str, Any]:
        arguments = self._arguments(batch, searched)
        if not batch.compiled_beam:
            return arguments | {"places": as_argument(batch.numbers(), self._by_request)}
        return arguments | {
            "beam_size": batch.compiled_beam,
            "narrow_to": as_argument(batch.beam_widths(), self._by_request),
        }

    def _score_arguments(self, batch: Batch, searched: Searched) -> Iterator[dict[str, Any]]:
        """For each call."""
        arguments = self._arguments(batch, searched)
        sequences = batch.sequences(_SEQUENCES_A_CALL)
        for part in np.split(sequences, sequences.shape[1] // _SEQUENCES_A_CALL, axis=1):
            count = np.array((part[..., 0] >= 0).sum(1).max(), np.int32)
            yield arguments | {
                "ids": as_argument(part, self._by_request),
                "count": as_argument(count, self._everywhere),
            }

    def weights_digest(self) -> str:
        """The same on every mesh. In a job of several processes, all of them must ask for it."""
        gather = jax.jit(lambda leaf: leaf, out_shardings=self._everywhere)
        total = hashlib.sha256()
        for leaf in jax.tree.leaves(self._params):
            whole = leaf if leaf.is_fully_replicated else gather(leaf)
            total.update(f"{leaf.dtype}{leaf.shape}".encode())
            # Read through one shard: the array itself would keep its copy on the host for good.
            total.update(np.asarray(whole.addressable_data(0)).reshape(-1).view(np.uint8).data)
        return total.hexdigest()

    def _on_mesh(self, leaf: ArrayLike) -> jax.Array:
        """Copies weights to every device, unless the model has placed them itself."""
        if isinstance(leaf, jax.Array) and leaf.sharding.device_set == self._everywhere.device_set:
            return leaf
        return spread(np.asarray(leaf), self._everywhere)


def _score_in_chunks(
    id_model: Model,
    text_model: Model,
    options: Mapping[str, Any],
    *,
    params: Any,
    constraint: Constraint | None,
    prompts: jax.Array,
    lengths: jax.Array,
    ids: jax.Array,
    count: jax.Array,
    needed_codes: int | None,
) -> IdScores:
    """The scores of the first `count` of each request's `ids` [B, N, L]. The rest hold zeros."""
    model, size = (text_model, _TEXTS_A_CHUNK) if constraint is None else (id_model, _IDS_A_CHUNK)
    after_prompts = model.prefill(params, prompts, lengths)
    model = dataclasses.replace(model, prefill=lambda *_: after_prompts)
    keywords = scoring_options(options, constraint)

    def add_chunk(number: jax.Array, found: IdScores) -> IdScores:
        chunk = lax.dynamic_slice_in_dim(ids, number * size, size, axis=1)
        result = score_prompts(
            model, params, constraint, prompts, lengths, chunk, needed_codes=needed_codes, **keywords
        )
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=number * size, axis=1)
        return jax.tree.map(write, found, IdScores.of(result))

    empty = IdScores(
        scores=np.zeros(ids.shape[:2], np.float32),
        allowed=np.zeros(ids.shape[:2], bool),
        model_scores=np.zeros(ids.shape[:2], np.float32),
        prefix_scores=np.zeros(ids.shape, np.float32),
        saw_nan=np.zeros(ids.shape[:2], bool),
    )
    return lax.fori_loop(np.int32(0), (count + size - 1) // size, add_chunk, empty)
