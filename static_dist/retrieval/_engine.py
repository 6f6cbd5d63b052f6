"""A placed index, a model and their compiled programs. Python, the files of `decode` and HTTP are fronts to it."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from static_dist import sharding
from static_dist._base import DamagedIndexError, stopped_clock
from static_dist._constraint import Constraint, check_constraint
from static_dist._hub import encode_setting, require_tokenizer
from static_dist._index import MAX_ADDED, Index
from static_dist._rules import PreparedRules, RuleKinds
from static_dist._trie import IndexConstraint
from static_dist.grammar import Grammar
from static_dist.retrieval._answers import AnswerWriter, Outcome, RunningBatch
from static_dist.retrieval._batching import Batch, Batcher, ReadyRequest, Work, compiled_beams
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._fit import Withheld, check_same_ids, check_same_vocabulary, withhold
from static_dist.retrieval._forms import read_form
from static_dist.retrieval._options import EngineOptions, ModelOptions
from static_dist.retrieval._prompts import PromptMaker, id_array, text_decoder
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._request import MAX_PROMPT_TOKENS, Request, parse_request
from static_dist.retrieval.backends._backend import LoadedModel, Searched, Task, request_axes
from static_dist.retrieval.backends._loading import check_same_tokenizer, find_tokenizer, load_model

_SERVED_BATCH_SIZE = 16


class Engine:
    """Takes requests through three stages: `check`, `dispatch` and `collect`. `_running` does the last two for a list.

    No call changes an engine but for its caches, so a server may run the stages on different threads. Another index
    or another model is a new engine, which shares what it can with this one while this one keeps working.
    """

    def __init__(
        self, options: EngineOptions, task: Task, model: LoadedModel, replacing: Constraint | None = None
    ):
        """If the index fits the room that `replacing` has on the devices, only what differs is sent to them."""
        self.options = options
        self.task = task
        self.model = model
        self.index = task.allowed if isinstance(task.allowed, Index) else None
        limits = options.limits
        splits = math.prod(task.mesh.shape[axis] for axis in request_axes(task.mesh))
        self.batcher = Batcher(
            batch_size=options.devices.batch_size or (_SERVED_BATCH_SIZE if limits else 2 * splits),
            row_multiple=splits,
            max_width=model.max_prompt_tokens,
            beams=compiled_beams(options, task.length),
        )
        self._decode = text_decoder(task.allowed, model)
        limit = limits.max_prompt_tokens if limits else None
        self._prompts = PromptMaker(
            allowed=task.allowed, model=model, options=options.prompts, decode=self._decode, limit=limit
        )
        allowed, self.withheld = task.allowed, Withheld()
        if self.index is not None:
            usable = task.form.usable(self.index, model.code_tokens) if task.form else model.code_tokens
            allowed, self.withheld = withhold(self.index, usable)
        self.constraint = self._place(allowed, replacing)
        self.placed = self.constraint if isinstance(self.constraint, IndexConstraint) else None
        self.many_items = (
            task.form.around(self.placed, model.code_tokens) if task.form and self.placed else None
        )
        answer = self.many_items or self.constraint
        self.needed_codes = check_constraint(self._after_reasoning(answer)).needed_codes()
        self._writer = AnswerWriter(
            placed=self.placed,
            many_items=self.many_items,
            end_token=answer.end_token,
            decode=self._decode,
            reasoning=task.reasoning,
        )

    @classmethod
    def load(
        cls, allowed: Index | Grammar, options: EngineOptions, replacing: Constraint | None = None
    ) -> "Engine":
        # What is quick to check comes before the weights are loaded and the index is placed.
        tokenizer = find_tokenizer(allowed, options.model)
        wording = options.prompts
        for name in wording.texts():
            require_tokenizer(tokenizer, name)
        prefix_text = wording.id_prefix if wording.answer_prefix is None else wording.answer_prefix
        prefix = encode_setting(tokenizer, "answer_prefix", prefix_text)
        reasoning = Reasoning.read(wording, prefix, tokenizer, allowed.end_token)
        task = Task(
            allowed=allowed,
            options=options.search.keywords(),
            mesh=_mesh(options),
            form=read_form(allowed, options, tokenizer, reasoning),
            reasoning=reasoning,
            answer_prefix=() if reasoning else prefix,
            prompt_cache_bytes=options.devices.prompt_budget(),
            max_prompt_tokens=options.limits.max_prompt_tokens if options.limits else MAX_PROMPT_TOKENS,
        )
        compiled_beams(options, task.length)
        engine = cls(options, task, load_model(options.model, tokenizer, task), replacing)
        if engine.withheld.items:
            logging.getLogger("static_dist").warning("%s", engine.withheld)
        return engine

    def with_index(self, index: Index) -> "Engine":
        """With the same weights. It runs no collective, so this engine may be searching meanwhile."""
        if self.index is None:
            raise ValueError("only an index can be replaced, and this engine has a grammar")
        if index.end_token != self.index.end_token:
            raise ValueError(
                f"the new index's end token is {index.end_token}, not {self.index.end_token}; start again for it"
            )
        if self.model.tokenizer is not None:
            check_same_tokenizer(index, self.model.tokenizer)
        task = dataclasses.replace(self.task, allowed=index)
        model = self.model.refit(self.model, task)
        if self._decode is None:  # a text means what it says, whichever item has it
            check_same_ids(self.index, self.model.code_tokens, index, model.code_tokens)
        return Engine(self.options, task, model, self.constraint)

    def with_model(
        self, model: ModelOptions, index: Index | None = None, *, same_weights: bool = False
    ) -> "Engine":
        """By default with the same index, which stays where it is on the devices. This one may be searching meanwhile.

        Only new weights can have learned new IDs, so with `same_weights` those are refused, as by `with_index`.
        """
        devices = dataclasses.replace(self.options.devices, config=self.task.mesh)
        options = dataclasses.replace(self.options, model=model, devices=devices)
        engine = Engine.load(self.task.allowed if index is None else index, options, self.constraint)
        if self.index is None:
            check_same_vocabulary(self.model.tokenizer, engine.model.tokenizer)
        elif same_weights and self._decode is None:
            assert engine.index is not None
            check_same_ids(self.index, self.model.code_tokens, engine.index, engine.model.code_tokens)
        return engine

    def _place(self, allowed: Index | Grammar, replacing: Constraint | None) -> Constraint:
        if isinstance(allowed, Index) and isinstance(replacing, IndexConstraint):
            try:
                return replacing.swap(allowed)
            except DamagedIndexError:
                raise
            except ValueError:  # it has outgrown the room
                pass
        devices = self.options.devices
        budgets = {"rule_bytes": devices.rule_bytes, "device_bytes": devices.device_bytes}
        room: dict[str, Any] = {name: size for name, size in budgets.items() if size is not None}
        if isinstance(allowed, Index) and (limits := self.options.limits):
            room |= {
                "spare": min(MAX_ADDED, allowed.contents.num_added + limits.spare),
                "headroom": limits.headroom,
            }
        return sharding.place(allowed, self.task.mesh, batch_axes=request_axes(self.task.mesh), **room)

    def identity(self) -> dict[str, str]:
        """What fixes the answer to a request, beside the index."""
        return self.model.identity() | {
            "token map": self.model.code_tokens.digest(),
            "options": repr((self.task.options, self.batcher.beams, self.options.search.exact)),
            "prompt settings": repr((self.options.prompts, self.task.answer_prefix)),
            **({self.task.form.option: repr(self.task.form)} if self.task.form else {}),
        }

    # Checking. It is thread-safe, and touches no device.

    def check(
        self, request: object, number: int = 0, tokens: np.ndarray | None = None, defers: bool | None = None
    ) -> ReadyRequest:
        """A request that passes cannot fail its batch.

        If another process has checked it, `tokens` are its prompt's, and `defers` is its `rule_kinds.deferred`.
        """
        if not isinstance(request, Request):
            request = parse_request(request, self.index)
        tokens, skipped = self._prompts.tokens(request) if tokens is None else (tokens, None)
        ready = ReadyRequest(request, tokens, number % 2**32, history_skipped=skipped, k=request.k)
        if request.boost is not None and (obstacle := self.obstacle_to_boosts()):
            raise ValueError(f"boost cannot go with {obstacle}")
        if self.task.form and (
            request.max_per or (request.candidates is not None and not request.candidate_texts)
        ):
            raise ValueError(
                f"{'max_per' if request.max_per else 'candidates'} cannot go with {self.task.form.option}"
            )
        ready = self._to_search(ready) if request.candidates is None else self._to_score(ready)
        ready = self._with_rules(ready, defers if self._can_defer(ready.compiled_beam) else False)
        # A server's batch must not wait for a filter. A list may be of any length, so only the cache keeps them.
        return ready if self.options.limits else ready.released()

    def obstacle_to_boosts(self) -> str | None:
        if self.task.form:
            return self.task.form.option
        if self.options.limits and self.index is not None and not self.index.fields:
            return (
                "a served index that has no fields"  # whose programs are then quicker to compile and to run
            )
        if self.options.search.samples:
            return "sampling"
        return "length_penalty" if self.options.search.length_penalty else None

    def _to_search(self, ready: ReadyRequest) -> ReadyRequest:
        request = ready.request
        if request.exact:
            self.options.check_exact()
        if not self.options.search.samples:
            exact = self.options.search.exact if request.exact is None else request.exact
            return self.batcher.with_beam(dataclasses.replace(ready, exact=bool(exact)))
        if request.max_per is not None:
            raise ValueError("max_per chooses among ranked beams, so it cannot go with sampling")
        if request.beam_size is not None:
            raise ValueError("beam_size is for beam search, so it cannot go with sampling")
        samples = self.task.options["num_samples"]
        return dataclasses.replace(ready, k=min(request.k or samples, samples))

    def _to_score(self, ready: ReadyRequest) -> ReadyRequest:
        request = ready.request
        if self.task.reasoning is not None:
            raise ValueError(
                "candidates cannot go with reasoning_delimiter: a score depends on the reasoning"
            )
        if request.beam_size is not None:
            raise ValueError("beam_size cannot go with candidates, all of which are scored")
        if self.index is not None and not request.candidate_texts:
            return ready.scoring(
                Work.SCORE_IDS, np.unique(id_array(self.index, request.candidate_items)[1], axis=0)
            )
        texts = self._prompts.candidate_texts(request.candidate_texts, len(ready.tokens))
        return ready.scoring(Work.SCORE_TEXTS, texts)

    def prepared(self, ready: ReadyRequest) -> ReadyRequest:
        """The request with its `rules` again. That is slow for a filter or a boost that is not cached."""
        if ready.rules is not None:
            return ready
        try:
            return self._with_rules(ready, ready.rule_kinds.deferred)
        except DamagedIndexError:
            raise
        except ValueError as error:  # of a filter that was deferred when the request was checked
            name = ready.number if ready.request.id is None else repr(ready.request.id)
            raise ValueError(f"request {name}: {error}") from None

    def _with_rules(self, ready: ReadyRequest, defers: bool | None) -> ReadyRequest:
        rules = PreparedRules()
        if given := ready.request.rules():
            assert self.placed is not None  # under a grammar, no request has any
            limits = self.options.limits
            with stopped_clock(ready.minute):
                rules = self.placed.prepare(
                    **given, max_exclude=limits.max_exclude if limits else None, defers=defers
                )
            # Other clients' requests would wait for a slow filter in their batch.
            if limits and defers is None and rules.deferred and rules.deferred[0].is_slow():
                return self._with_rules(ready, defers=False)
        return dataclasses.replace(ready, rules=rules, rule_kinds=rules.kinds)

    def _can_defer(self, beam: Sequence[int]) -> bool:
        """Whether a filter may be evaluated only where this beam goes; with none, only for the candidates."""
        search = self.options.search
        needs_whole_masks = search.samples or search.stop_early or search.normalize == "allowed"
        if self.placed is None or needs_whole_masks or self.task.is_in_tokens:
            return False
        return self.placed.can_defer(max(beam, default=0))

    def for_whole_pass(self, ready: ReadyRequest) -> ReadyRequest:
        """With no `rules`, if they were deferred. Preparing them again may refuse the request."""
        if self.placed is None or not ready.rule_kinds.deferred:
            return ready
        self.placed.stop_deferring(self.rules_of([ready])[0])
        kinds = dataclasses.replace(ready.rule_kinds, filters=True, deferred=False)
        return dataclasses.replace(ready, rules=None, rule_kinds=kinds)

    def count_fitting(self, requests: Sequence[ReadyRequest]) -> int:
        """How many of the first requests can share a batch, given the devices' room for rules and for prompts."""
        if cache := self.model.prompt_cache:
            requests = requests[
                : cache.count_held(requests, self.batcher.rows() // self.batcher.row_multiple)
            ]
        return len(requests) if self.placed is None else self.placed.count_fitting(self.rules_of(requests))

    def rules_of(self, requests: Sequence[ReadyRequest]) -> list[PreparedRules]:
        return [self.prepared(ready).rules or PreparedRules() for ready in requests]

    # Running one batch. Every process of a job must dispatch the same batches in the same order.

    def dispatch(self, batch: Batch) -> RunningBatch:
        """Starts the work. With JAX, it does not wait for the search."""
        if cache := self.model.prompt_cache:
            batch = dataclasses.replace(batch, places=cache.choose_rows(batch))
        searched = self._searched(batch)
        work = self.model.backend.search if batch.work is Work.SEARCH else self.model.backend.score
        return RunningBatch(batch, searched.constraint, work(batch, searched))

    def compile(self, batch: Batch) -> None:
        """Compiles the batch's program and runs nothing, so another thread may be dispatching meanwhile."""
        # The same kinds of rules give the same program, and with none in use, none is sent to the devices.
        requests = [dataclasses.replace(ready, rules=PreparedRules()) for ready in batch.requests]
        batch = dataclasses.replace(batch, requests=requests)
        self.model.backend.compile(batch, self._searched(batch))

    def _searched(self, batch: Batch) -> Searched:
        if batch.work is Work.SCORE_TEXTS:
            return Searched(None, None)
        constraint = self.many_items or self.constraint
        if self.placed is not None and batch.rule_kinds != RuleKinds():
            used = set(batch.request_rows())
            rules = [
                own if row in used or not own.deferred else PreparedRules()  # the host reads for no spare row
                for row, own in enumerate(self.rules_of(batch.row_requests()))
            ]
            # A server's programs with rules are ready for a deferred filter too.
            may_defer = batch.rule_kinds.deferred or self.options.limits is not None
            kinds = dataclasses.replace(
                batch.rule_kinds, deferred=may_defer and self._can_defer(batch.compiled_beam)
            )
            restricted = self.placed.restrict_prepared(rules, kinds)
            constraint = self.many_items.over(restricted) if self.many_items else restricted
        return Searched(self._after_reasoning(constraint), self.needed_codes)

    def _after_reasoning(self, constraint: Constraint) -> Constraint:
        if self.task.reasoning is None:
            return constraint
        code_tokens = CodeTokens.make(constraint) if self.task.form else self.model.code_tokens
        return self.task.reasoning.before(constraint, code_tokens, self.model.vocab_size)

    def collect(self, running: RunningBatch) -> list[Outcome | ReadyRequest]:
        """For each request, its outcome; or the request again, if it needs a wider beam or a whole pass."""
        requests = running.batch.requests
        try:
            outcomes = list(self._writer.outcomes(running, self.rules_of(requests)))
        except ValueError:  # a deferred filter may fail for an item that its search had no need to read
            if not any(ready.rule_kinds.deferred for ready in requests):
                raise
            return [self.for_whole_pass(ready) for ready in requests]
        return [self._again(outcome) or outcome for outcome in outcomes]

    def _again(self, outcome: Outcome) -> ReadyRequest | None:
        ready = outcome.ready
        if ready.rule_kinds.deferred and outcome.cutoffs is not None and outcome.cutoffs.max() == np.inf:
            return self.for_whole_pass(ready)
        wider = self.batcher.widened(ready) if ready.exact and not outcome.is_settled else None
        return wider if wider is None or self._can_defer(wider.compiled_beam) else self.for_whole_pass(wider)


def _mesh(options: EngineOptions) -> Mesh:
    config = options.devices.config
    if isinstance(config, Mesh):
        return Mesh(config.devices, config.axis_names)  # with Auto axes, which any model works under
    mesh = sharding.load_mesh(config)
    if config is None:
        if options.model.backend == "torch":  # the model runs on one device, and the search beside it
            mesh = Mesh(mesh.devices.ravel()[:1].reshape(1, 1), ("data", "index"))
        logging.getLogger("static_dist").info("The mesh is %s.", sharding.describe_mesh(mesh))
    return mesh
