"""The whole path from requests to answers."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist import sharding
from static_dist._base import check_integer
from static_dist._catalog import load_tokenizer
from static_dist._constraint import Constraint
from static_dist._index import Index, load_index
from static_dist._search import Model, Normalize
from static_dist._trie import IndexConstraint
from static_dist.grammar import Grammar
from static_dist.retrieval._answers import Answer, RunningBatch, read_answers
from static_dist.retrieval._batching import Batch, Batcher
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._requests import ReadyRequest, Request, check_text, parse_request
from static_dist.retrieval._strategy import search_options
from static_dist.retrieval.backends._backend import LoadedModel, Task
from static_dist.retrieval.backends._jax import request_axes
from static_dist.retrieval.backends._sources import PathName, find_model
from static_dist.retrieval.prompts._history import HistoryFormat, HistorySpeller
from static_dist.retrieval.prompts._prompt_maker import PromptMaker
from static_dist.retrieval.prompts._tokenizer import PromptTokenizer, encode_setting


class Retriever:
    """Answers requests with ranked items, given an index and a model.

    It samples if given any of the options from `num_samples` to `seed`, and otherwise runs a beam search.

    Args:
      index: an index's folder, an `Index`, or a grammar from `static_dist.grammar`.
      checkpoint: a Hugging Face checkpoint: a folder, or a name on the hub.
      model: in place of a checkpoint, a `Model`, or a function `factory(index, mesh)` that returns one.
      config: a mesh config's file, a bundled one's name such as "cpu-8", or a `Mesh` that has an "index" axis.
        By default, JAX's first device.
      backend: what runs the checkpoint. "torch" takes any causal or encoder-decoder model of transformers.
      dtype: of the checkpoint's weights: "float32", the default, or "bfloat16".
      tokenizer: a model's name, or a `tokenizer.json` or its folder. By default, the checkpoint's.
      token_format: for a catalog of bare integers, the checkpoint's name for a code, as in `make_token_map`.
      level_offsets: in place of that, the checkpoint's token for code 0: one, or one for each level.
      prompt_template: the prompt of a request that has a `history`, whose IDs replace "{history}".
      id_prefix: text put before each ID in a history, such as "<|sid_begin|>".
      id_suffix: text put after each.
      id_separator: text put between them. By default nothing, or ", " if the IDs are texts.
      answer_prefix: text put before the answer, whatever the form of the prompt. By default, `id_prefix`.
      reasoning_delimiter: lets the model write freely up to this text, and constrains only what follows.
      reasoning_budget: the most tokens before that delimiter.
      batch_size: requests a batch, rounded up to a multiple of the devices that split them. By default 2 each.
      normalize: as in `beam_search`.
      beam_size: as in `beam_search`; by default 20.
      stop_early: as in `beam_search`.
      length_penalty: as in `beam_search`.
      num_samples: as in `sample`.
      temperature: as in `sample`.
      top_k: as in `sample`.
      top_p: as in `sample`.
      distinct: as in `sample`.
      resample: as in `sample`.
      seed: with a request's place in its list, it fixes the draws; by default 0.
    """

    def __init__(
        self,
        index: PathName | Index | Grammar,
        *,
        checkpoint: PathName | None = None,
        model: Model | Callable[..., Model] | None = None,
        config: PathName | Mesh | None = None,
        backend: Literal["jax", "torch"] = "jax",
        dtype: Literal["float32", "bfloat16"] | None = None,
        tokenizer: PathName | None = None,
        token_format: str | Sequence[str] | None = None,
        level_offsets: int | Sequence[int] | None = None,
        prompt_template: str = "{history}",
        id_prefix: str = "",
        id_suffix: str = "",
        id_separator: str | None = None,
        answer_prefix: str | None = None,
        reasoning_delimiter: str | None = None,
        reasoning_budget: int | None = None,
        batch_size: int | None = None,
        normalize: Normalize = "vocab",
        beam_size: int | Sequence[int] | None = None,
        stop_early: bool | None = None,
        length_penalty: float | None = None,
        num_samples: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        distinct: bool | None = None,
        resample: bool | None = None,
        seed: int | None = None,
    ):
        # What is quick to check comes before the weights are loaded and the index is placed.
        allowed = _open(index)
        if batch_size is not None:
            check_integer("batch_size", batch_size, 1)
        source = find_model(
            allowed,
            checkpoint=checkpoint,
            model=model,
            backend=backend,
            dtype=dtype,
            tokenizer=tokenizer,
            token_format=token_format,
            level_offsets=level_offsets,
        )
        history_format = HistoryFormat(
            prompt_template=prompt_template,
            id_prefix=id_prefix,
            id_suffix=id_suffix,
            id_separator=id_separator,
        )
        history_format.check(source.tokenizer)
        prefix_text = id_prefix if answer_prefix is None else check_text("answer_prefix", answer_prefix)
        prefix = encode_setting(source.tokenizer, "answer_prefix", prefix_text)
        self._reasoning = Reasoning.read(
            reasoning_delimiter,
            reasoning_budget,
            answer_prefix=prefix,
            tokenizer=source.tokenizer,
            end_token=allowed.end_token,
        )
        options = {
            "beam_size": beam_size,
            "stop_early": stop_early,
            "length_penalty": length_penalty,
            "num_samples": num_samples,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "distinct": distinct,
            "resample": resample,
            "seed": seed,
        }
        length = allowed.length + (self._reasoning.length if self._reasoning else 0)
        self._options = search_options(options, normalize, length)
        self._prompt_settings = (history_format, prefix, reasoning_delimiter, reasoning_budget)

        mesh = _mesh(config)
        self._constraint = sharding.place(allowed, mesh, batch_axes=request_axes(mesh))
        self._model = source.load(
            Task(
                allowed=allowed,
                constraint=self._constraint,
                mesh=mesh,
                options=self._options,
                reasoning=self._reasoning,
                answer_prefix=() if self._reasoning else prefix,
            )
        )
        self._index = allowed if isinstance(allowed, Index) else None
        self._decode = _text_decoder(allowed, self._model, source.tokenizer)
        self._prompts = self._prompt_maker(source.tokenizer, history_format, allow_empty=checkpoint is None)
        splits = math.prod(mesh.shape[axis] for axis in request_axes(mesh))
        self._batcher = Batcher(
            batch_size=batch_size or 2 * splits, row_multiple=splits, max_width=self._model.max_prompt_tokens
        )

    def retrieve(self, requests: Iterable[Mapping[str, object]]) -> list[Answer]:
        """An answer for each request, in order. Every request is checked before any is run.

        In a job of several processes, all of them must make the same calls.

        Args:
          requests: each has one of `prompt` (token ids), `text`, `messages` (a chat) and `history` (item ids).
            It may have an `id`, which is echoed; a `subset`'s name; item ids to `exclude`; and `k`, the most
            results to give.

        Returns:
          For each request, `{"id": ..., "results": [{"tokens": ..., "score": ..., "items": ...}]}`, as a line
          of `static-dist decode`'s output has it.
        """
        if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
            raise ValueError(f"retrieve takes a list of requests, not {requests!r:.60}")
        ready = []
        for number, fields in enumerate(requests):
            try:
                ready.append(self._check(fields, number))
            except ValueError as error:
                raise ValueError(f"request {number}: {error}") from None
        return [answer for answers in self._answer_in_order(ready) for answer in answers]

    # The stages, for callers that schedule them themselves. None of them changes the retriever.

    def _check(self, fields: object, number: int = 0) -> ReadyRequest:
        """A request that passes cannot fail its batch."""
        return self._make_ready(parse_request(fields, self._index), number)

    def _make_ready(self, request: Request, number: int) -> ReadyRequest:
        """The part of `_check` that needs the tokenizer and the model."""
        return ReadyRequest(request, self._prompts.tokens(request), number)

    def _dispatch(self, batch: Batch) -> RunningBatch:
        """Starts the search. With JAX, it does not wait for the result."""
        constraint = _restricted(self._constraint, batch)
        searched = constraint
        if self._reasoning is not None:
            searched = self._reasoning.before(constraint, self._model.code_tokens, self._model.vocab_size)
        result = self._model.backend.search(batch, searched)
        return RunningBatch(batch=batch, result=result, constraint=constraint, searched=searched)

    def _collect(self, running: RunningBatch) -> list[Answer]:
        return read_answers(running, self._decode, self._reasoning)

    def _answer_in_order(self, requests: Sequence[ReadyRequest], start: int = 0) -> Iterator[list[Answer]]:
        """The answers to `requests[start:]`, each as soon as all before it are known."""
        batches = self._batcher.batches(requests, start)
        waiting: dict[int, Answer] = {}
        following = next(map(self._dispatch, batches), None)
        while (running := following) is not None:
            # The devices run the next batch while the host reads this one. Two never run at once.
            jax.block_until_ready(running.result)
            following = next(map(self._dispatch, batches), None)
            for ready, answer in zip(running.batch.requests, self._collect(running), strict=True):
                if ready.number >= start:
                    waiting[ready.number] = answer
            answers = []
            while start in waiting:
                answers.append(waiting.pop(start))
                start += 1
            yield answers

    def _prompt_maker(
        self, tokenizer: PromptTokenizer | None, history_format: HistoryFormat, *, allow_empty: bool
    ) -> PromptMaker:
        history = None
        if self._index is not None:
            history = HistorySpeller(
                index=self._index,
                format=history_format,
                code_tokens=self._model.code_tokens,
                tokenizer=tokenizer,
                decode=self._decode,
            )
        return PromptMaker(
            tokenizer=tokenizer,
            history=history,
            ending=self._model.prompt_ending,
            vocab_size=self._model.vocab_size,
            max_tokens=self._model.max_prompt_tokens,
            allow_empty=allow_empty,
        )

    def _identity(self) -> dict[str, str]:
        """What fixes the answer to a request, beside the index."""
        return self._model.identity() | {
            "token map": self._model.code_tokens.digest(),
            "options": repr(self._options),
            "prompt settings": repr(self._prompt_settings),
        }


def _open(index: object) -> Index | Grammar:
    if isinstance(index, str | os.PathLike):
        return load_index(index)
    if not isinstance(index, Index | Grammar):
        raise ValueError(
            f"index must be an index's folder, an Index or a grammar, not {type(index).__name__}"
        )
    return index


def _mesh(config: PathName | Mesh | None) -> Mesh:
    if config is None:
        return Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("data", "index"))
    if isinstance(config, Mesh):
        return Mesh(config.devices, config.axis_names)  # with Auto axes, which any model works under
    if not isinstance(config, str | os.PathLike):
        raise ValueError(
            f"config must be a mesh config's name or file, or a Mesh, not {type(config).__name__}"
        )
    return sharding.load_mesh(config)


def _text_decoder(
    allowed: Index | Grammar, model: LoadedModel, tokenizer: PromptTokenizer | None
) -> Callable[[Sequence[int]], str] | None:
    """What gives an answer's text; None unless its codes are the tokenizer's own tokens."""
    reading = allowed._reading if isinstance(allowed, Index) else None
    # An index that was built from arrays does not say what they were, but texts vary in length.
    is_text = allowed.end_token is not None or (reading is not None and reading.tokenizer is not None)
    if tokenizer is None or not is_text or not model.code_tokens.is_identity:
        return None
    # Any end token will do for decoding, and the checkpoint need not name one.
    return load_tokenizer(tokenizer.path, allowed.end_token or 0).decode


def _restricted(constraint: Constraint, batch: Batch) -> Constraint:
    if not (batch.with_subsets or batch.with_exclude):
        return constraint
    assert isinstance(constraint, IndexConstraint)
    requests = [ready.request for ready in batch.row_requests()]
    return constraint.restrict(
        subsets=[request.subset for request in requests] if batch.with_subsets else None,
        exclude=[request.exclude for request in requests] if batch.with_exclude else None,
    )
