"""Finds the model and its tokenizer, and checks that they fit the index, before any weight is read."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from static_dist._base import optional
from static_dist._catalog import Reading
from static_dist._hub import (
    PromptTokenizer,
    checkpoint_tokenizer,
    load_prompt_tokenizer,
    load_tokenizer,
    matching_tokenizer,
    require_tokenizer,
    tokenizer_digest,
)
from static_dist._index import Index, MissingTokensError, check_offsets, make_token_map
from static_dist._search import Model
from static_dist.grammar import Grammar
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval.backends._checkpoint import CheckpointSource
from static_dist.retrieval.backends._factory import FactorySource

PathName = str | os.PathLike[str]


def find_model(
    allowed: Index | Grammar,
    *,
    checkpoint: PathName | None,
    model: Model | Callable[..., Model] | None,
    backend: str,
    dtype: str | None,
    tokenizer: PathName | None,
    token_format: str | Sequence[str] | None,
    level_offsets: int | Sequence[int] | None,
) -> CheckpointSource | FactorySource:
    """The arguments are the `Retriever`'s."""
    if backend not in ("jax", "torch"):
        raise ValueError(f"backend must be jax or torch, not {backend!r}")
    if dtype not in (None, "float32", "bfloat16"):
        raise ValueError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    if checkpoint is not None and model is None:
        if backend == "torch":
            optional("static_dist.hf", "torch")  # before JAX starts, since it keeps JAX from filling the GPU
        found = _find_tokenizer(allowed, tokenizer, checkpoint)
        find_code_tokens = functools.partial(
            _code_tokens, tokenizer=found, token_format=token_format, level_offsets=level_offsets
        )
        return CheckpointSource(
            name=checkpoint,
            backend=backend,
            dtype=dtype or "float32",
            tokenizer=found,
            code_tokens=find_code_tokens(allowed),
            find_code_tokens=find_code_tokens,
        )
    if model is None or checkpoint is not None:
        raise ValueError("give one of checkpoint and model")
    for_checkpoints = {
        "backend": None if backend == "jax" else backend,
        "dtype": dtype,
        "token_format": token_format,
        "level_offsets": level_offsets,
    }
    if stray := [name for name, value in for_checkpoints.items() if value is not None]:
        raise ValueError(f"{stray[0]} applies to a checkpoint; a model of your own settles that itself")
    return FactorySource(model, _find_tokenizer(allowed, tokenizer, None))


def _find_tokenizer(
    allowed: Index | Grammar, given: PathName | None, checkpoint: PathName | None
) -> PromptTokenizer | None:
    found = None if checkpoint is None else checkpoint_tokenizer(checkpoint)
    if given is not None:
        own = load_prompt_tokenizer(given)
        if found is not None and not _are_copies(own, found):
            raise ValueError(f"the tokenizer {given} is not the checkpoint's; leave it out")
        if found is None or not own.is_bare:  # a bare copy lacks the settings that the model was trained with
            found = own
    if found is None:
        return None
    vocab_size = load_tokenizer(
        found.source, end_token=0
    ).vocab_size  # with any end token, none is looked for
    if isinstance(allowed, Grammar) and allowed.vocab_size != vocab_size:
        raise ValueError(
            f"the grammar was made for a tokenizer of {allowed.vocab_size:,} tokens, and the model's has "
            f"{vocab_size:,}; make it with the model's"
        )
    check_same_tokenizer(allowed, found.source)
    return found


def _are_copies(one: PromptTokenizer, other: PromptTokenizer) -> bool:
    return any(
        matching_tokenizer(first.source, 0, tokenizer_digest(load_tokenizer(second.source, 0)))
        for first, second in ((one, other), (other, one))
    )


def check_same_tokenizer(allowed: Index | Grammar, tokenizer: PathName) -> None:
    if isinstance(allowed, Index) and _reading(allowed).tokenizer is not None:
        make_token_map(allowed, tokenizer)  # which refuses an index that another tokenizer made


def _code_tokens(
    allowed: Index | Grammar,
    tokenizer: PromptTokenizer | None,
    token_format: str | Sequence[str] | None,
    level_offsets: int | Sequence[int] | None,
) -> CodeTokens:
    if isinstance(allowed, Grammar) or _reading(allowed).tokenizer is not None:
        if token_format is not None or level_offsets is not None:
            raise ValueError(
                "token_format and level_offsets are for codes, and these are a tokenizer's tokens"
            )
        require_tokenizer(tokenizer, "a grammar or an index of text")
        return CodeTokens.make(allowed)
    reading = _reading(allowed)
    if level_offsets is not None:
        if token_format is not None:
            raise ValueError("give only one of token_format and level_offsets")
        code_tokens = CodeTokens.make(allowed, offsets=level_offsets)
        if tokenizer is not None:
            check_offsets(allowed, tokenizer.source, code_tokens.layout.offsets)
        return code_tokens
    if token_format is None and reading.code_formats is None and reading.level_offsets:
        return CodeTokens.make(allowed, offsets=reading.level_offsets)  # the catalog held the tokens
    source = require_tokenizer(tokenizer, "without level_offsets, finding the codes' tokens").source
    try:
        return CodeTokens.make(allowed, token_map=make_token_map(allowed, source, token_format))
    except MissingTokensError as error:  # if few items use them, those are withheld
        return dataclasses.replace(CodeTokens.make(allowed, token_map=error.token_map), missing=str(error))


def _reading(index: Index) -> Reading:
    return index._reading or Reading()
