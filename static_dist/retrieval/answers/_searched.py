"""From the result of a batch's search to one answer a request."""

import dataclasses

import jax
import numpy as np

from static_dist._constraint import Constraint, ReasoningConstraint
from static_dist._search import SampleResult, SearchResult
from static_dist._trie import IndexConstraint
from static_dist.retrieval._batching import Batch
from static_dist.retrieval._reasoning import Reasoning
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval._requests import ReadyRequest
from static_dist.retrieval.answers._results import Outcome, Result, ResultWriter, boost_parts, shortest


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningSearch:
    batch: Batch
    result: SearchResult  # the devices may still be working on it
    constraint: Constraint  # of the answers, under this batch's rules
    searched: Constraint  # that constraint, after the reasoning if there is any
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
        # Looking items up is most of the host's work, so it is left out for the beams that no answer can hold.
        slots = max(self._slots_needed(ready, codes.shape[1]) for ready in self.batch.requests)
        items = None
        if isinstance(self.constraint, IndexConstraint):
            items = self.constraint.items(codes[:, :slots])

        def describe(ready: ReadyRequest, row: int, slot: int) -> Result:
            at = (row, slot)
            described = writer.result(
                codes[at], result.scores[at], None if items is None else items[row][slot]
            )
            if ready.request.boost is not None:
                described |= boost_parts(result.model_scores[at], result.boosts[at])
            if isinstance(result, SampleResult):
                described["log_prob"] = shortest(result.log_probs[at])
                described["log_kept"] = shortest(result.log_kept[at])
            if self.reasoning is not None:
                described["reasoning"] = self.reasoning.text(result.tokens[at].tolist())
            return described

        outcomes = []
        for row, ready in enumerate(self.batch.requests):
            most = ready.request.k or self.default_k
            valid = np.flatnonzero(result.valid[row]).tolist()
            ranked: list[list[ItemId]] = [items[row][slot] if items else [] for slot in valid if slot < slots]
            given = [valid[place] for place in writer.choose(ready.request, ranked, most)]
            proved = 0 if result.certain is None else int(result.certain[row])
            certain = sum(slot < proved for slot in given)
            results = [describe(ready, row, slot) for slot in given]
            answer = writer.answer(ready.request, results, certain=certain)
            if isinstance(result, SampleResult):
                answer["effective_size"] = shortest(result.effective_size[row])
            if result.saw_nan[row]:
                answer["saw_nan"] = True
            cutoffs = None if result._cutoffs is None else result._cutoffs[row]
            dropped_nothing = cutoffs is not None and cutoffs.max() == -np.inf
            outcome = Outcome(
                ready=ready,
                answer=answer,
                is_settled=certain == most or bool(dropped_nothing),
                cutoffs=cutoffs,
                beam_size=max(self.batch.beam_size) if self.batch.beam_size else None,
                last_score=float(result.scores[row, valid[-1]]) if valid else None,
            )
            outcomes.append(outcome)
        return outcomes

    def _slots_needed(self, ready: ReadyRequest, beams: int) -> int:
        """A search's empty slots come last. Among samples, they may be anywhere."""
        if ready.request.max_per is not None or self.default_k is None:
            return beams
        return min(beams, ready.request.k or self.default_k)
