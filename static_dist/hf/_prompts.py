"""Checks the prompts, takes their padding off, and puts on the padding that a model needs."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from static_dist.hf._model import TorchModel

Tokens: TypeAlias = torch.Tensor | np.ndarray | Sequence[Sequence[int]]


def from_torch(values: object) -> Any:
    """A tensor as a NumPy array, and anything else as it is."""
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else values


def to_numpy(values: object) -> np.ndarray:
    return np.asarray(from_torch(values))


def read_prompts(model: TorchModel, input_ids: Tokens, attention_mask: Tokens | None) -> list[np.ndarray]:
    """Each request's tokens, without padding."""
    rows = _rows("input_ids", input_ids)
    if attention_mask is None:
        _refuse_padding(model, rows)
    else:
        masks = _rows("attention_mask", attention_mask)
        same_shape = [len(mask) for mask in masks] == [len(row) for row in rows]
        if not same_shape or not all(np.isin(mask, (0, 1)).all() for mask in masks):
            raise ValueError(
                "attention_mask must have the shape of input_ids, with 1 for a token and 0 for padding"
            )
        rows = [row[mask == 1] for row, mask in zip(rows, masks, strict=True)]
    for request, row in enumerate(rows):
        if not len(row):
            raise ValueError(f"prompt {request} is empty; give it at least one token")
        _check_tokens(f"prompt {request}", row, model.inner.get_input_embeddings())
    return [row.astype(np.int64) for row in rows]


def read_decoder_prefix(model: TorchModel, decoder_prefix: Sequence[int] | None) -> np.ndarray:
    """The tokens that stand before every answer. An encoder-decoder's begin with its start token."""
    settings = model.inner.generation_config
    if decoder_prefix is None:
        forced = settings.forced_bos_token_id if model.is_encoder_decoder else None
        decoder_prefix = [] if forced is None else [forced]
    prefix = to_numpy(decoder_prefix)
    if prefix.ndim != 1:
        raise ValueError(f"decoder_prefix must be one list of tokens, not {decoder_prefix!r:.60}")
    if len(prefix):
        _check_tokens("decoder_prefix", prefix, model.inner.get_output_embeddings())
    if not model.is_encoder_decoder:
        return prefix.astype(np.int64)
    starts = (
        settings.decoder_start_token_id,
        getattr(model.inner.config, "decoder_start_token_id", None),
        settings.bos_token_id,
    )
    start = next((token for token in starts if token is not None), None)
    if not isinstance(start, int):
        raise ValueError(
            f"set model.generation_config.decoder_start_token_id to one token; it is {start!r:.60}"
        )
    return np.array([start, *prefix], np.int64)


def padded(
    rows: list[np.ndarray], side: Literal["left", "right"], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens and their attention mask, both int64 [batch, longest]."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    if side == "left":
        mask = mask[:, ::-1]
    tokens = np.zeros(mask.shape, np.int64)
    tokens[mask] = np.concatenate(rows)
    return torch.from_numpy(tokens).to(device), torch.from_numpy(mask.astype(np.int64)).to(device)


def _rows(name: str, values: Tokens) -> list[np.ndarray]:
    listed = values if isinstance(values, list | tuple) else np.atleast_1d(to_numpy(values))
    rows = [to_numpy(row) for row in listed]
    if not rows or any(row.ndim != 1 for row in rows):
        raise ValueError(f"{name} must be [batch, tokens], or a list of lists of tokens, not {values!r:.60}")
    return rows


def _check_tokens(name: str, tokens: np.ndarray, embeddings: torch.nn.Module | None) -> None:
    """On a GPU, a token outside the embeddings would leave the device unusable."""
    if tokens.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integers, not {tokens.dtype}")
    size = getattr(embeddings, "num_embeddings", None) or getattr(embeddings, "out_features", np.inf)
    outside = tokens[(tokens < 0) | (tokens >= size)]
    if len(outside):
        raise ValueError(f"{name} has the token {outside[0]}, which is outside the model's {size:,} tokens")


def _refuse_padding(model: TorchModel, rows: list[np.ndarray]) -> None:
    """Without a mask, padding would be read as part of the prompt."""
    settings = model.inner.generation_config
    pad = settings.pad_token_id
    if pad is None or len(rows) == 1 or len({len(row) for row in rows}) > 1 or not len(rows[0]):
        return
    for edge in (0, -1):
        has_pad = [row[edge] == pad for row in rows]
        if any(has_pad) and not all(has_pad):
            raise ValueError(
                f"prompt {has_pad.index(True)} seems padded with the token {pad}; pass attention_mask"
            )
