"""Turns candidates into the sequences that are scored: items into their IDs, and texts into tokens."""

from collections.abc import Sequence

import numpy as np

from static_dist._hub import PromptTokenizer, load_tokenizer, require_tokenizer
from static_dist._index import Index
from static_dist.retrieval._request_values import ItemId
from static_dist.retrieval.backends._backend import LoadedModel


def id_array(index: Index, item_ids: Sequence[ItemId]) -> tuple[np.ndarray, np.ndarray]:
    """For each ID of these items, its item's place in the list; and the IDs [count, length], with end tokens."""
    found = index._ids_of_batch(list(item_ids)) if len(item_ids) else []
    owners = np.repeat(np.arange(len(found)), np.array([len(ids) for ids in found], int))
    padding = [index.end_token] * index.length
    rows = [(one_id + padding)[: index.length] for ids in found for one_id in ids]
    return owners, np.array(rows, np.int32).reshape(-1, index.length)


def every_id(index: Index) -> np.ndarray:
    """int32 [IDs, length], in ID order."""
    parts = [np.zeros((0, index.length), np.int32)]
    for chunk in index._contents.chunks():
        missing = ((0, 0), (0, index.length - chunk.ids.shape[1]))
        parts.append(np.pad(chunk.ids.astype(np.int32), missing, constant_values=index.end_token or 0))
    return np.unique(np.concatenate(parts), axis=0)


def text_array(
    texts: Sequence[str],
    *,
    prompt_length: int,
    model: LoadedModel,
    tokenizer: PromptTokenizer | None,
    end_token: int | None,
) -> np.ndarray:
    """int32 [texts, length], padded with -1. Each has an end token, so that "New" does not always beat "New York".

    Without an `end_token`, it is the tokenizer's.
    """
    source = require_tokenizer(tokenizer, "a text among candidates").source
    room = model.text_room
    if room is None:
        raise ValueError("texts as candidates need a checkpoint, or a model of your own that writes texts")
    if prompt_length > room.max_prompt_tokens:
        raise ValueError(
            f"the prompt has {prompt_length:,} tokens, and the model has room for {room.max_prompt_tokens:,} "
            "beside texts as candidates; shorten it"
        )
    reader = load_tokenizer(source, end_token)
    sequences = np.full((len(texts), room.length), -1, np.int32)
    for row, text, tokens in zip(sequences, texts, reader.encode(texts), strict=True):
        if len(tokens) >= room.length:
            raise ValueError(
                f"candidates: a text has at most {room.length - 1:,} tokens, and {text!r:.60} has {len(tokens):,}"
            )
        row[: len(tokens) + 1] = [*tokens, reader.end_token]
        if row.max() >= model.vocab_size:
            raise ValueError(f"candidates: {text!r:.60} has a token outside the model's {model.vocab_size:,}")
    return sequences
