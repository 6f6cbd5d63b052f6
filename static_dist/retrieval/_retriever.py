"""The whole path from requests to answers."""

import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from jax.sharding import Mesh

from static_dist import sharding
from static_dist._base import check_integer
from static_dist._constraint import Constraint
from static_dist._hub import encode_setting
from static_dist._index import Index, load_index
from static_dist._search import Model, Normalize
from static_dist.grammar import Grammar
from static_dist.retrieval._fit import Withheld, withhold
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._request_values import ItemId, check_text
from static_dist.retrieval._requests import ReadyRequest, Work
from static_dist.retrieval._rules import allowed_rows, kinds_used
from static_dist.retrieval._stages import HostSettings, Stages
from static_dist.retrieval._strategy import Strategy
from static_dist.retrieval.answers._results import Answer
from static_dist.retrieval.answers._scored import RunningScores
from static_dist.retrieval.backends._backend import IdScores, Task
from static_dist.retrieval.backends._jax import request_axes
from static_dist.retrieval.backends._sources import PathName, find_model
from static_dist.retrieval.prompts._candidates import every_id, id_array
from static_dist.retrieval.prompts._history import HistoryFormat


class Retriever(Stages):
    """Answers requests with ranked items, given an index and a model.

    It samples if given any of the options from `num_samples` to `resample`, and otherwise runs a beam search.

    Args:
      index: an index's folder, an `Index`, or a grammar from `static_dist.grammar`.
      checkpoint: a Hugging Face checkpoint: a folder, or a name on the hub.
      model: in place of a checkpoint, a `Model`, or a function `factory(index, mesh)` that returns one.
      config: a mesh config's file, a bundled one's name such as "cpu-8", or a `Mesh` that has an "index" axis.
        By default, all the machine's accelerators, or else one CPU device.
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
      rule_bytes: the most that recent filters and boosts may take of each device, as in `sharding.place`.
      device_bytes: the most that the index may take of each device, as in `sharding.place`.
      exact: searches again with wider beams, for the requests that need it, until their `k` results are certain.
      max_beam_size: the widest of those beams; by default 1,024.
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
      seed: when sampling, it fixes the draws, with a request's place in its list; by default 0.
    """

    _max_prompt_tokens: int | None = None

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
        rule_bytes: int | str | None = None,
        device_bytes: int | str | None = None,
        exact: bool = False,
        max_beam_size: int | None = None,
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
        reasoning = Reasoning.read(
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
        self._strategy = Strategy(
            given=options, normalize=normalize, exact=exact, max_beam_size=max_beam_size, reasoning=reasoning
        )
        checked_options, widening = self._strategy.check(allowed.length)
        self._prompt_settings = (history_format, prefix, reasoning_delimiter, reasoning_budget)
        self._budgets = {"rule_bytes": rule_bytes, "device_bytes": device_bytes}

        mesh = _mesh(config, backend)
        task = Task(
            allowed=allowed,
            mesh=mesh,
            options=checked_options,
            reasoning=reasoning,
            answer_prefix=() if reasoning else prefix,
        )
        settings = HostSettings(
            tokenizer=source.tokenizer,
            history_format=history_format,
            allow_empty_prompt=checkpoint is None,
            batch_size=batch_size,
            max_prompt_tokens=self._max_prompt_tokens,
        )
        loaded = source.load(task)
        withheld = Withheld()
        if isinstance(allowed, Index):
            allowed, withheld = withhold(allowed, loaded.code_tokens)
        if withheld.items:
            logging.getLogger("static_dist").warning("%s", withheld)
        super().__init__(task, loaded, settings, widening, self._place(allowed, mesh), withheld)

    def retrieve(self, requests: Iterable[Mapping[str, object]]) -> list[Answer]:
        """An answer for each request, in order. Every request is checked before any is run.

        In a job of several processes, all of them must make the same calls.

        Args:
          requests: each has one of `prompt` (token ids), `text`, `messages` (a chat) and `history` (item ids).
            It may have an `id`, which is echoed; the rules `subset`, `exclude`, `allow`, `prefix`, `where` and
            `boost`, with `values`; `candidates` to score in place of a search; and `k`, `max_per` and `fields`,
            which shape the answer. The manual's page on requests describes them all.

        Returns:
          For each request, `{"id": ..., "results": [{"tokens": ..., "score": ..., "items": ...}], "certain": ...}`,
          as a line of `static-dist decode`'s output has it.
        """
        if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
            raise ValueError(f"retrieve takes a list of requests, not {requests!r:.60}")
        ready = []
        for number, fields in enumerate(requests):
            try:
                ready.append(self._check(fields, number))
            except ValueError as error:
                raise ValueError(f"request {number}: {error}") from None
        return [outcome.answer for outcome in self._outcomes(ready)]

    def _place(self, allowed: Index | Grammar, mesh: Mesh, **room: Any) -> Constraint:
        budgets: dict[str, Any] = {name: size for name, size in self._budgets.items() if size is not None}
        return sharding.place(allowed, mesh, batch_axes=request_axes(mesh), **budgets, **room)

    def _identity(self) -> dict[str, str]:
        """What fixes the answer to a request, beside the index."""
        return self._model.identity() | {
            "token map": self._model.code_tokens.digest(),
            "options": repr((self._task.options, self._batcher.widening)),
            "prompt settings": repr(self._prompt_settings),
        }

    # For measuring quality.

    def _with_search(
        self,
        *,
        exact: bool | None = None,
        beam_size: int | Sequence[int] | None = None,
        max_beam_size: int | None = None,
    ) -> Self:
        """With these in place of its own. It shares the model, the placed index and the compiled programs."""
        strategy = self._strategy
        exact = strategy.exact if exact is None else exact
        other = copy.copy(self)
        other._strategy = dataclasses.replace(
            strategy,
            given={**strategy.given, **({} if beam_size is None else {"beam_size": beam_size})},
            exact=exact,
            max_beam_size=max_beam_size or (strategy.max_beam_size if exact else None),
        )
        _, widening = other._strategy.check(self._task.allowed.length)
        other._batcher = dataclasses.replace(self._batcher, widening=widening)
        return other

    def _id_array(self, item_ids: Sequence[ItemId]) -> tuple[np.ndarray, np.ndarray]:
        assert self._index is not None
        return id_array(self._index, item_ids)

    def _allowed_items(self, ready: ReadyRequest, ids: np.ndarray) -> list[list[ItemId]]:
        """The items that the request allows, for each of `ids` [count, length]."""
        return [[row.item for row in rows] for rows in allowed_rows(self._constraint, [ready], ids)]

    def _score_ids(self, requests: Sequence[ReadyRequest], ids: Sequence[np.ndarray]) -> Iterator[IdScores]:
        """For each request in order, the scores of its own `ids` [count, length] under its rules."""
        scored = [self._scoring(ready, own) for ready, own in zip(requests, ids, strict=True)]
        batcher = self._batcher.for_count(len(scored))
        rule_kinds = kinds_used(scored)
        for window in batcher.windows(scored):
            found: dict[int, IdScores] = {}
            for running in self._run(batcher.batches(window, rule_kinds)):
                assert isinstance(running, RunningScores)
                found |= {
                    ready.number: each
                    for ready, each in zip(running.batch.requests, running.scores(), strict=True)
                }
            yield from (found[ready.number] for ready in window)

    def _rank_catalog(self, requests: Sequence[ReadyRequest]) -> Iterator[Answer]:
        """The answers that come of scoring every ID of the index. Candidates are ranked as always."""
        if self._index is None:
            raise ValueError("scoring the whole catalog needs an index")
        ids = every_id(self._index)

        def with_every_id(ready: ReadyRequest) -> ReadyRequest:
            request = dataclasses.replace(
                ready.request, k=ready.request.k or self._batcher.widening.default_k
            )
            return self._scoring(dataclasses.replace(ready, request=request), ids)

        scored = [with_every_id(ready) if ready.work is Work.SEARCH else ready for ready in requests]
        return (outcome.answer for outcome in self._outcomes(scored))

    def _scoring(self, ready: ReadyRequest, ids: np.ndarray) -> ReadyRequest:
        self._refuse_reasoning("scoring")
        return dataclasses.replace(
            ready, work=Work.SCORE_IDS, to_score=np.asarray(ids, np.int32), widenings=0
        )


def _open(index: object) -> Index | Grammar:
    if isinstance(index, str | os.PathLike):
        return load_index(index)
    if not isinstance(index, Index | Grammar):
        raise ValueError(
            f"index must be an index's folder, an Index or a grammar, not {type(index).__name__}"
        )
    return index


def _mesh(config: PathName | Mesh | None, backend: str) -> Mesh:
    if config is None:
        mesh = sharding.load_mesh()
        if backend == "torch":  # the model runs on one device, and the search beside it
            mesh = Mesh(mesh.devices.ravel()[:1].reshape(1, 1), ("data", "index"))
        logging.getLogger("static_dist").info("Running on %s.", sharding._describe_mesh(mesh))
        return mesh
    if isinstance(config, Mesh):
        return Mesh(config.devices, config.axis_names)  # with Auto axes, which any model works under
    if not isinstance(config, str | os.PathLike):
        raise ValueError(
            f"config must be a mesh config's name or file, or a Mesh, not {type(config).__name__}"
        )
    return sharding.load_mesh(config)
