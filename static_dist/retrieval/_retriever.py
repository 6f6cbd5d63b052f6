"""The engine's front for Python."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from static_dist._base import clock_minute, shared_minute, stopped_clock
from static_dist._catalog import Catalog, read_catalog
from static_dist._index import Index, build_index, load_index
from static_dist.grammar import Grammar
from static_dist.retrieval._batching import ReadyRequest
from static_dist.retrieval._engine import Engine
from static_dist.retrieval._options import EngineOptions, PathName
from static_dist.retrieval._running import run_requests


class Retriever:
    """Answers requests with ranked items, given an index and a model.

    It samples if given any of the options from `num_samples` to `resample`, and otherwise runs a beam search.

    Args:
      index: an index's folder or an `Index`; a catalog's file or a `Catalog`, which is indexed in memory; or a
        grammar from `static_dist.grammar`.
      **options: the keywords below. One of `checkpoint` and `model` is needed.

    Keyword Args:
      checkpoint: a Hugging Face checkpoint: a folder, or a name on the hub.
      model: in place of a checkpoint, a `Model`, a function `factory(index, mesh)` that returns one, or "untrained".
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
      items_per_answer: each result is then a `list` of this many distinct items, written in one go. They stand apart
        as the IDs of a history do, but texts by default on lines of their own.
      json_schema: each result is then JSON under this schema, in which a string that has `"x-catalog": true` is a name
        from the index. It is a dictionary, or its text.
      max_length: with `json_schema`, as in `grammar.from_json_schema`.
      reasoning_delimiter: lets the model write freely up to this text, and constrains only what follows.
      reasoning_budget: the most tokens before that delimiter.
      batch_size: requests a batch, rounded up to a multiple of the devices that split them. By default 2 each.
      rule_bytes: the most that recent filters and boosts may take of each device, as in `sharding.place`.
      device_bytes: the most that the index may take of each device, as in `sharding.place`.
      prompt_cache_bytes: the most that the keys of a checkpoint's recent prompts may take of each device, such as
        "4GB"; 0 reuses none. By default 1GB, or room for 65,536 tokens if that is less.
      exact: searches again with wider beams, for the requests that need it, until their `k` results are certain.
      max_beam_size: the widest beam that a request may get, by `exact`, `k` or its own `beam_size`; by default 1,024.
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

    def __init__(self, index: PathName | Index | Catalog | Grammar, **options: Any):
        checked = EngineOptions.of(**options)
        self.engine = Engine.load(_open(index), checked)

    def answer(self, **request: object) -> dict[str, Any]:
        """The answer to one request, whose keys are the keywords: `answer(history=["comb"], k=10)`."""
        with one_time(self.engine):
            ready = self.engine.check(request)
        return next(run_requests(self.engine, [ready])).answer

    def retrieve(self, requests: Iterable[Mapping[str, object]]) -> list[dict[str, Any]]:
        """An answer for each request, in order. Every request is checked before any is run.

        In a job of several processes, all of them must make the same calls.

        Args:
          requests: each has one of `prompt` (token ids), `text`, `messages` (a chat) and `history` (item ids), and
            perhaps rules and options of its own. The manual's page on requests describes every key.

        Returns:
          For each request, `{"id": ..., "results": [{"tokens": ..., "score": ..., "items": ...}], "certain": ...}`,
          as a line of `static-dist decode`'s output has it.
        """
        with one_time(self.engine):
            ready = check_each("retrieve", requests, self.engine.check)
        return [outcome.answer for outcome in run_requests(self.engine, ready)]


def one_time(engine: Engine) -> contextlib.AbstractContextManager[None]:
    """The requests that are checked meanwhile get the same time, in every process."""
    return stopped_clock(shared_minute() if engine.task.mesh.is_multi_process else clock_minute())


def check_each(
    caller: str, requests: object, check: Callable[[object, int], ReadyRequest]
) -> list[ReadyRequest]:
    if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
        raise ValueError(f"{caller} takes a list of requests, not {requests!r:.60}")
    ready = []
    for number, fields in enumerate(requests):
        try:
            ready.append(check(fields, number))
        except ValueError as error:
            raise ValueError(f"request {number}: {error}") from None
    return ready


def _open(index: object) -> Index | Grammar:
    if isinstance(index, str | os.PathLike):
        index = read_catalog(index) if os.path.isfile(index) else load_index(index)
    if isinstance(index, Catalog):
        return build_index(index)
    if not isinstance(index, Index | Grammar):
        raise ValueError(
            f"index must be an index's folder, an Index, a catalog or a grammar, not {type(index).__name__}"
        )
    return index
