"""Any constraint as a logits processor for transformers' `generate`."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
import transformers
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, check_end_token, check_integer
from static_dist._constraint import Constraint, check_constraint
from static_dist._search import SearchResult
from static_dist.hf._columns import check_model_size
from static_dist.hf._generated import checked_result
from static_dist.hf._masking import keep_allowed, without_missing
from static_dist.hf._prompts import Tokens, to_numpy
from static_dist.hf._walk import Walk

# The score of a token that a row takes for lack of any other. With -inf, greedy search would take token 0 and
# sampling would fail. Beam search treats a beam with this score as an empty slot.
_LAST_RESORT = -1e9


class LogitsProcessor(transformers.LogitsProcessor):
    """Pass it as `generate(..., logits_processor=[processor])`, and then pass the output to `result`.

    It works out each row's parent from the tokens, so it follows any reordering of beams. It serves one
    `generate` at a time, and can then be used again.

    Args:
      constraint: any constraint. If it is restricted, the rows are shared evenly among its requests.
      offsets: as in `beam_search`.
      end_token: what a row takes, in the model's vocabulary, once nothing else is allowed. By default the
        constraint's; IDs of fixed length need one, unless `max_new_tokens` stops them.
      prompt_length: how many tokens stand before the ID: the width of the padded prompts, or 1 for an
        encoder-decoder. It is needed only for assisted generation, and to let a forced first token through,
        which counts as one more.
      token_map: in place of `offsets`, as in `beam_search`.
    """

    def __init__(
        self,
        constraint: Constraint,
        *,
        offsets: int | Sequence[int] = 0,
        end_token: int | None = None,
        prompt_length: int | None = None,
        token_map: ArrayLike | None = None,
    ):
        packed = check_constraint(constraint)
        if packed._is_boosted:
            raise ValueError(
                "generate cannot steer its beams by a boost; use hf.beam_search, or restrict without boost"
            )
        self._constraint = packed
        self._layout = TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size)
        self._end_token = check_end_token(end_token)
        if end_token is None and packed.end_token is not None:
            self._end_token = int(self._layout.host_table(packed.vocab_size)[-1, packed.end_token])
            if self._end_token < 0:
                raise ValueError(
                    f"token_map gives no token to the constraint's end token, {packed.end_token}"
                )
        self._prompt_length = (
            None if prompt_length is None else check_integer("prompt_length", prompt_length, 0)
        )
        self._model_size: int | None = None  # once it has been checked
        self._shortest_prompt: int | None = None
        # What the previous call of this generation saw and found.
        self._walk: Walk | None = None
        self._generation: object = None
        self._previous_tokens = np.empty((0, 0), np.int64)
        self._had_no_option = np.empty(0, bool)

    @torch.no_grad()
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """`scores` [rows, model vocabulary], with -inf for the tokens that may not follow `input_ids`."""
        self._check_model_size(scores.shape[1])
        tokens = to_numpy(input_ids).astype(np.int64)
        if self._prompt_length is not None and tokens.shape[1] < self._prompt_length:
            if _forced_token(scores[0]) is None:
                raise ValueError(
                    f"prompt_length is {self._prompt_length}, but the prompts have {tokens.shape[1]} tokens"
                )
            return scores
        if (generation := _current_generation()) is not self._generation:
            self._generation = generation
            self._walk = None
        walk = self._continued(tokens) or self._begun(tokens)
        self._walk = None  # an error ends the generation
        if self._end_token is None and walk.position >= self._constraint.length:
            raise ValueError(
                f"the IDs have {self._constraint.length} tokens: set max_new_tokens to that, or give end_token"
            )
        kept, self._had_no_option = self._masked(walk, tokens, scores)
        self._walk = walk
        self._previous_tokens = tokens
        return kept

    def __getstate__(self) -> dict[str, object]:
        """A copy starts afresh."""
        return vars(self) | {"_walk": None, "_generation": None}

    def result(self, output: object, input_ids: Tokens, *, keep_repeats: bool = False) -> SearchResult:
        """What `generate` returned, as a `SearchResult` in which only whole, allowed IDs are `valid`.

        A row is not valid if it was cut off, if its request had nothing allowed, if transformers only filled a
        spare beam with it, or if it repeats an earlier row. None is `certain`, since `generate` does not
        say what it dropped. The next `generate` then starts afresh.

        Args:
          output: from `generate`. If that was a beam search with `return_dict_in_generate=True` and
            `output_scores=True`, the result has its `sequences_scores`; otherwise valid rows score NaN.
          input_ids: as they were given to `generate`.
          keep_repeats: leaves repeats valid, as independent samples need.
        """
        self._walk = None
        sequences = to_numpy(getattr(output, "sequences", output))
        prompts = to_numpy(input_ids)
        if sequences.ndim != 2 or sequences.dtype.kind not in "iu":
            raise ValueError(f"output must be what generate returned, not {output!r:.60}")
        if prompts.ndim < 2 or not len(prompts) or len(sequences) % len(prompts):
            raise ValueError(
                f"input_ids must be the [batch, tokens] that gave these {len(sequences)} rows, "
                f"not the shape {list(prompts.shape)}"
            )
        scores = getattr(output, "sequences_scores", None)
        return checked_result(
            self._constraint,
            self._layout,
            sequences[:, self._answer_start(sequences, prompts) :],
            None if scores is None else to_numpy(scores.float()),
            requests=len(prompts),
            keep_repeats=keep_repeats,
        )

    def _answer_start(self, sequences: np.ndarray, prompts: np.ndarray) -> int:
        """A causal model's output begins with its prompt, and an encoder-decoder's with the decoder's own."""
        if self._prompt_length is not None:
            return self._prompt_length
        if np.array_equal(sequences[:: len(sequences) // len(prompts), : prompts.shape[1]], prompts):
            return prompts.shape[1]
        return 1 if self._shortest_prompt is None else self._shortest_prompt

    def _check_model_size(self, size: int) -> None:
        if size == self._model_size:
            return
        check_model_size(self._constraint, self._layout, size)
        if self._end_token is not None and self._end_token >= size:
            raise ValueError(f"end_token is {self._end_token}, but the model has {size:,} tokens")
        self._model_size = size

    @property
    def _filler(self) -> int:
        """The token of a row that has no option."""
        return 0 if self._end_token is None else self._end_token

    def _continued(self, tokens: np.ndarray) -> Walk | None:
        """The walk after the rows' last tokens, or None if this call cannot follow from the previous one."""
        walk = self._walk
        if walk is None or tokens[:, :-1].shape != self._previous_tokens.shape:
            return None
        parents = _find_rows(self._previous_tokens, tokens[:, :-1], walk.shape[1])
        if parents is None or tokens.shape[1] == self._prompt_length:
            return None
        walk.reorder(parents)
        walk.advance(walk.codes(tokens[:, -1]))
        # Spare beams and padding may hold any token, but within one generation some row takes one that we offered.
        offered = ~walk.dead | (self._had_no_option[parents] & (tokens[:, -1] == self._filler))
        return walk if offered.any() else None

    def _begun(self, tokens: np.ndarray) -> Walk:
        walk = Walk(self._constraint, self._layout, self._constraint._batch_size or 1, len(tokens))
        start = tokens.shape[1] if self._prompt_length is None else self._prompt_length
        if self._shortest_prompt is None or start < self._shortest_prompt:
            self._shortest_prompt = start
        for column in tokens.T[start:]:
            walk.advance(walk.codes(column))
        return walk

    def _masked(
        self, walk: Walk, tokens: np.ndarray, scores: torch.Tensor
    ) -> tuple[torch.Tensor, np.ndarray]:
        """The new scores, in which every row has some token, and which rows the constraint gave no option."""
        code_tokens = walk.code_tokens()
        code_tokens[code_tokens >= scores.shape[1]] = -1
        masks = without_missing(walk.masks(), code_tokens)
        kept, best = keep_allowed(scores, masks, code_tokens)
        no_option = np.asarray(~masks.any(1))
        must_end = no_option & walk.finished  # whole IDs of fixed length, which go on with the end token
        best = torch.where(torch.from_numpy(must_end).to(best.device), scores[:, self._filler], best)
        going = must_end | ~no_option
        blocked = going & to_numpy(best <= _LAST_RESORT)  # by processors that ran before this one
        if blocked.any():
            self._refuse_blocked_prompts(walk, tokens, scores, blocked=blocked, going=going)

        last_resort = max(_LAST_RESORT, torch.finfo(scores.dtype).min)
        rows = torch.from_numpy(np.flatnonzero(no_option))
        kept[rows, self._filler] = best[rows].clamp(min=last_resort)
        overruled = np.flatnonzero(blocked & ~no_option)
        if len(overruled):
            lowest = scores.new_full((len(overruled), scores.shape[1]), last_resort)
            kept[torch.from_numpy(overruled)], _ = keep_allowed(lowest, masks[overruled], code_tokens)
        return kept, no_option

    def _refuse_blocked_prompts(
        self, walk: Walk, tokens: np.ndarray, scores: torch.Tensor, blocked: np.ndarray, going: np.ndarray
    ) -> None:
        """Raises if earlier processors have ruled out every allowed token of every row of some prompt."""
        prompts, answers = np.split(tokens, [tokens.shape[1] - walk.position], axis=1)
        going = going & ~(answers == self._end_token).any(1)
        requests = np.arange(len(tokens)) // walk.shape[1]
        _, groups = np.unique(np.column_stack([requests, prompts]), axis=0, return_inverse=True)
        groups = groups.ravel()
        for row in np.flatnonzero(going & blocked & ~np.isin(groups, groups[going & ~blocked])):
            forced = _forced_token(scores[row])
            if forced is not None and forced == self._end_token and walk.position > 0:
                continue  # generate has reached its length limit, and `result` marks the rows that it cut off
            raise ValueError(
                f"generate's settings rule out every token that the constraint allows in row {row}, after "
                f"{walk.position} tokens of the ID. {self._advice(walk, scores[row], tokens.shape[1])} "
                "A model's generation_config can hold such settings too"
            )

    def _advice(self, walk: Walk, scores: torch.Tensor, width: int) -> str:
        forced = _forced_token(scores)
        if forced is not None and walk.position == 0:
            return (
                f"The token {forced} is forced: give the processor prompt_length={width + 1} to let it through, "
                "or pass forced_bos_token_id=None."
            )
        if forced is not None:
            return f"The token {forced} is forced: pass forced_eos_token_id=None, or a larger max_new_tokens."
        others = (
            "no_repeat_ngram_size=0, and no encoder_no_repeat_ngram_size, bad_words_ids or suppress_tokens."
        )
        if self._end_token is not None and scores[self._end_token] <= _LAST_RESORT:
            return f"The end token is ruled out: pass min_length=0 and no min_new_tokens; also {others}"
        return f"Pass {others}"


def _current_generation() -> object:
    """What tells this call of `generate` from others: the list of processors that it made. Otherwise None.

    The tokens cannot tell, since a prompt that is the previous output looks like that generation's next step.
    """
    processors = None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is transformers.LogitsProcessorList.__call__.__code__:
            processors = frame.f_locals["self"]
        elif frame.f_code.co_qualname == "GenerationMixin.generate":
            return processors
    return None


def _forced_token(scores: torch.Tensor) -> int | None:
    """The only token that one row's `scores` leave open, if there is just one."""
    open_tokens = torch.where(scores > _LAST_RESORT)[0]
    return int(open_tokens[0]) if len(open_tokens) == 1 else None


def _find_rows(known: np.ndarray, wanted: np.ndarray, rows_a_request: int) -> np.ndarray | None:
    """The place of each `wanted` row among the `known` rows of its request, or None if any is not there."""
    requests = np.arange(len(known), dtype=np.int64)[:, None] // rows_a_request
    whole_row = f"V{8 * (known.shape[1] + 1)}"
    known = np.hstack([requests, known]).view(whole_row)[:, 0]
    wanted = np.hstack([requests, wanted]).view(whole_row)[:, 0]
    order = known.argsort()
    places = order.take(known.searchsorted(wanted, sorter=order), mode="clip")
    return places if (known[places] == wanted).all() else None
