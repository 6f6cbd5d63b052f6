"""Applies packed masks to a model's scores. Only the masks, or the places of a few bits, go to the model's device."""

import numpy as np
import torch

from static_dist._base import WORD_BITS


def without_missing(masks: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """`masks` [rows, words], less the codes that `tokens` [vocab_size] gives no token."""
    if tokens.min() >= 0:
        return masks
    has_token = np.pad(tokens >= 0, (0, -len(tokens) % WORD_BITS))
    return masks & np.packbits(has_token, bitorder="little").view(np.uint32)


def keep_allowed(
    scores: torch.Tensor, masks: np.ndarray, tokens: np.ndarray
) -> tuple[torch.Tensor, torch.Tensor]:
    """`scores` [rows, model vocabulary] with -inf outside the masks, and the best score left in each row.

    Args:
      masks: uint32 [rows, words], with a bit for each code.
      tokens: int64 [vocab_size]: each code's column in `scores`; -1 only for codes that no mask allows.
    """
    kept = _empty_like(scores).fill_(-torch.inf)
    if 16 * np.count_nonzero(masks) > masks.size:
        _copy_many(scores, kept, masks, tokens)
        return kept, kept.amax(1)
    rows, codes = _set_bits(masks)
    places = torch.from_numpy(rows).to(scores.device), torch.from_numpy(tokens[codes]).to(scores.device)
    allowed_scores = scores[places]
    kept[places] = allowed_scores
    best = scores.new_full((len(scores),), -torch.inf).scatter_reduce_(0, places[0], allowed_scores, "amax")
    return kept, best


def _copy_many(scores: torch.Tensor, kept: torch.Tensor, masks: np.ndarray, tokens: np.ndarray) -> None:
    packed = torch.from_numpy(masks.view(np.uint8).copy()).to(scores.device)
    bits = torch.arange(8, dtype=torch.uint8, device=scores.device)
    allowed = (packed[..., None] >> bits).bitwise_and_(1).view(torch.bool).flatten(1)
    codes = np.flatnonzero(tokens >= 0)
    if np.array_equal(tokens[codes], tokens[0] + np.arange(len(codes))):  # a slice copies nothing
        span = slice(tokens[0], tokens[0] + len(codes))
        torch.where(allowed[:, : len(codes)], scores[:, span], kept[:, span], out=kept[:, span])
    else:
        columns = torch.from_numpy(tokens[codes])
        kept[:, columns] = scores[:, columns].where(allowed[:, torch.from_numpy(codes)], -torch.inf)


def _set_bits(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the code of each bit that is set."""
    words = np.flatnonzero(masks != 0)
    bits = np.flatnonzero(np.unpackbits(masks.take(words).view(np.uint8), bitorder="little"))
    return np.divmod(words[bits // WORD_BITS] * WORD_BITS + bits % WORD_BITS, masks.shape[1] * WORD_BITS)


def _empty_like(scores: torch.Tensor) -> torch.Tensor:
    """NumPy asks the system for huge pages. With small ones, first touching the memory is most of a step."""
    if not scores.is_cpu:
        return torch.empty_like(scores)
    return torch.from_numpy(np.empty(scores.nbytes, np.uint8)).view(scores.dtype).view(scores.shape)
