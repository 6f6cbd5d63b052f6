"""From the result of a batch's search to one answer a request."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from static_dist._constraint import Constraint, ReasoningConstraint
from static_dist._search import SampleResult, SearchResult
from static_dist._trie import IndexConstraint, ItemRow
from static_dist.retrieval._batching import Batch
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._requests import ReadyRequest
from static_dist.retrieval._rules import allowed_rows
from static_dist.retrieval.answers._results import Outcome, RankedId, ResultWriter, answer_to, shortest


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningSearch:
    batch: Batch
    result: SearchResult  # the devices may still be working on it
    constraint: Constraint  # without this batch's rules
    searched: Constraint  # under those rules, and after the reasoning if there is any
    reasoning: Reasoning | None
    default_k: int | None

    def wait(self) -> None:
        jax.block_until_ready(self.result)

    def outcomes(self, writer: ResultWriter) -> list[Outcome]:
        """Waits for the result."""
        result = jax.device_get(self.result)
        codes = result.tokens
        if isinstance(self.searched, ReasoningConstraint):
            codes = self.searched.answers(result.tokens)
        requests = self.batch.requests
        model_scores = result.scores if result.model_scores is None else result.model_scores
        # Looking items up is most of the host's work, so it is put off for the beams that few answers need.
        slots = max(self._slots_needed(ready, codes.shape[1]) for ready in requests)
        first_rows = self._rows(requests, codes[: len(requests), :slots])

        def ranked(row: int) -> Iterator[RankedId]:
            rows = first_rows[row * slots : (row + 1) * slots]
            for slot in np.flatnonzero(result.valid[row]).tolist():
                if slot >= len(rows):
                    rows += self._rows([requests[row]], codes[row, slots:][None])
                yield RankedId(slot, result.scores[row, slot], model_scores[row, slot], rows[slot])

        outcomes = []
        for row, ready in enumerate(requests):
            most = ready.request.k or self.default_k
            if isinstance(result, SampleResult):  # a draw counts each time that it is made
                given = list(itertools.islice(ranked(row), most))
            else:
                given = writer.choose(ready.request, ranked(row), most)
            results = writer.results(ready.request, given, codes[row])
            for described, found in zip(results, given, strict=True):
                if isinstance(result, SampleResult):
                    described["log_prob"] = shortest(result.log_probs[row, found.place])
                    described["log_kept"] = shortest(result.log_kept[row, found.place])
                if self.reasoning is not None:
                    described["reasoning"] = self.reasoning.text(result.tokens[row, found.place].tolist())
            cutoffs = None if result._cutoffs is None else result._cutoffs[row]
            dropped_nothing = cutoffs is not None and cutoffs.max() == -np.inf
            proved = 0 if result.certain is None else int(result.certain[row])
            least_proved = result.scores[row, proved - 1] if proved else np.inf
            certain = sum(bool(dropped_nothing or found.score >= least_proved) for found in given)
            answer = answer_to(ready, results, certain=certain)
            if isinstance(result, SampleResult):
                answer["effective_size"] = shortest(result.effective_size[row])
            if result.saw_nan[row]:
                answer["saw_nan"] = True
            outcome = Outcome(
                ready=ready,
                answer=answer,
                is_settled=certain == most or bool(dropped_nothing),
                cutoffs=cutoffs,
            )
            outcomes.append(outcome)
        return outcomes

    def _rows(self, requests: Sequence[ReadyRequest], codes: np.ndarray) -> list[list[ItemRow]]:
        if isinstance(self.constraint, IndexConstraint):
            return allowed_rows(self.constraint, requests, codes)
        return [[]] * math.prod(codes.shape[:2])

    def _slots_needed(self, ready: ReadyRequest, beams: int) -> int:
        """A search's empty slots come last. Among samples, they may be anywhere."""
        if ready.request.max_per is not None or self.default_k is None:
            return beams
        return min(beams, ready.request.k or self.default_k)
