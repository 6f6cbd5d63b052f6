"""Any constraint as a logits processor for `generate` of Hugging Face transformers. It needs the `torch` extra."""

from collections.abc import Sequence

import numpy as np
import torch
import transformers

from static_dist._base import WORD_BITS, check_end_token, check_integer, per_level
from static_dist._constraint import Constraint, advance_state, check_constraint, packed_masks


class LogitsProcessor(transformers.LogitsProcessor):
    """Pass it as `generate(..., logits_processor=[processor])`.

    It works out each row's parent from the tokens, so it follows any reordering of beams. A call that does not
    extend the previous one by a token begins a new generation, with all its tokens as the prompt.

    Args:
      constraint: any constraint. If it is restricted, the rows are shared evenly among its requests.
      offsets: as in `beam_search`.
      end_token: what a row takes, in the model's vocabulary, once nothing else is allowed. By default the
        constraint's; IDs of fixed length need one, unless `max_new_tokens` stops them.
      prompt_length: the width of the padded prompts, or 1 for an encoder-decoder. It is needed only for
        assisted generation, and where one generation's output is the next one's whole prompt.
    """

    def __init__(
        self,
        constraint: Constraint,
        *,
        offsets: int | Sequence[int] = 0,
        end_token: int | None = None,
        prompt_length: int | None = None,
    ):
        self._constraint = check_constraint(constraint)
        self._offsets = per_level("offsets", offsets, constraint.length, 0)
        self._end_token = check_end_token(end_token)
        if end_token is None and constraint.end_token is not None:
            self._end_token = constraint.end_token + self._offsets[-1]
        self._prompt_length = (
            None if prompt_length is None else check_integer("prompt_length", prompt_length, 0)
        )
        self._seen, self._position, self._state = np.empty((0, 0), np.int64), 0, np.empty(0, np.uint32)

    @torch.no_grad()
    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens, constraint = input_ids.cpu().numpy().copy(), self._constraint
        if scores.shape[1] < (needed := max(self._offsets) + constraint.vocab_size):
            raise ValueError(f"the model has {scores.shape[1]:,} tokens, and the constraint needs {needed:,}")
        if (parents := self._parents(tokens)) is None:
            self._begin(tokens)
        else:
            self._advance(
                self._state.reshape(len(tokens), -1)[parents].reshape(self._state.shape), tokens[:, -1]
            )
        self._seen = tokens
        masks = np.asarray(packed_masks(constraint, self._state, self._levels())).reshape(len(tokens), -1)
        kept = _only(scores, masks, self._offset())
        if self._end_token is not None:
            stuck = torch.from_numpy(np.flatnonzero(~masks.any(1)))
            kept[stuck, self._end_token] = scores[stuck, self._end_token]
        elif self._position >= constraint.length:
            raise ValueError(
                f"the IDs have {constraint.length} tokens: set max_new_tokens to that, or give end_token"
            )
        return kept

    def _parents(self, tokens: np.ndarray) -> np.ndarray | None:
        """Each row's place among the previous call's rows of its request, or None if a generation begins."""
        if tokens[:, :-1].shape != self._seen.shape or tokens.shape[1] == self._prompt_length:
            return None
        requests = np.arange(len(tokens))[:, None] * len(self._state) // len(tokens)
        before, now = (
            np.hstack([requests, rows]).view(f"V{8 * tokens.shape[1]}")[:, 0]
            for rows in (self._seen, tokens[:, :-1])
        )
        order = before.argsort()
        parents = order[np.minimum(before.searchsorted(now, sorter=order), len(order) - 1)]
        return parents if (before[parents] == now).all() else None

    def _begin(self, tokens: np.ndarray) -> None:
        requests = self._constraint._batch_size or 1
        if len(tokens) % requests:
            raise ValueError(
                f"the constraint is restricted for {requests} requests, and there are {len(tokens)} rows"
            )
        self._position, self._state = 0, np.asarray(self._constraint.start(requests, len(tokens) // requests))
        for column in () if self._prompt_length is None else tokens.T[self._prompt_length :]:
            self._advance(self._state, column)

    def _advance(self, state: np.ndarray, tokens: np.ndarray) -> None:
        codes = (tokens - self._offset()).astype(np.int32).reshape(state.shape[:2])
        self._state = np.asarray(advance_state(self._constraint, state, codes, self._levels()))
        self._position += 1

    def _offset(self) -> int:
        return self._offsets[min(self._position, len(self._offsets) - 1)]

    def _levels(self) -> range:
        """The first levels have the widest rows, so they get programs of their own; the rest share one."""
        start = min(self._position, 2, self._constraint.length - 1)
        return range(start, start + 1 if start < 2 else self._constraint.length)


def _only(scores: torch.Tensor, masks: np.ndarray, offset: int) -> torch.Tensor:
    """`scores` with -inf outside the masks. Only packed masks, or the places of a few, go to the model's device."""
    kept = _empty_like(scores).fill_(-torch.inf)
    if 16 * np.count_nonzero(masks) > masks.size:
        packed = torch.from_numpy(masks.view(np.uint8).copy()).to(scores.device)
        bits = torch.arange(8, dtype=torch.uint8, device=scores.device)
        allowed = (packed[..., None] >> bits).bitwise_and_(1).view(torch.bool).flatten(1)
        span = slice(offset, min(scores.shape[1], offset + allowed.shape[1]))
        torch.where(allowed[:, : span.stop - offset], scores[:, span], kept[:, span], out=kept[:, span])
    else:
        words = np.flatnonzero(masks != 0)
        bits_set = np.flatnonzero(np.unpackbits(masks.take(words).view(np.uint8), bitorder="little"))
        rows, codes = np.divmod(
            words[bits_set // WORD_BITS] * WORD_BITS + bits_set % WORD_BITS, masks.shape[1] * WORD_BITS
        )
        at = torch.from_numpy(rows), torch.from_numpy(offset + codes)
        kept[at] = scores[at]
    return kept


def _empty_like(scores: torch.Tensor) -> torch.Tensor:
    """NumPy asks the system for huge pages. With small ones, first touching the memory is most of a step."""
    if not scores.is_cpu:
        return torch.empty_like(scores)
    return torch.from_numpy(np.empty(scores.nbytes, np.uint8)).view(scores.dtype).view(scores.shape)
