"""Finds the tokenizer, and loads the model: a checkpoint, or a JAX model of the user's own."""

import dataclasses
import functools

from static_dist._base import optional
from static_dist._catalog import Reading
from static_dist._hub import (
    PromptTokenizer,
    checkpoint_tokenizer,
    load_prompt_tokenizer,
    load_tokenizer,
    matching_tokenizer,
    tokenizer_digest,
)
from static_dist._index import Index, make_token_map
from static_dist._search import Model
from static_dist.grammar import Grammar
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._options import UNTRAINED, ModelOptions, PathName
from static_dist.retrieval._request import MAX_PROMPT_TOKENS
from static_dist.retrieval.backends._backend import LoadedModel, Task, TextRoom
from static_dist.retrieval.backends._checkpoint import load_weights
from static_dist.retrieval.backends._jax import JaxBackend
from static_dist.retrieval.backends._untrained import untrained_model


@dataclasses.dataclass(frozen=True)
class _IndexStandIn:
    """What a factory gets in the index's place when the model writes more than one ID."""

    length: int
    vocab_size: int
    end_token: int | None


def find_tokenizer(allowed: Index | Grammar, options: ModelOptions) -> PromptTokenizer | None:
    """The model's, checked against the index or the grammar."""
    if options.backend == "torch":
        optional("static_dist.hf", "torch")  # before JAX starts, since it keeps JAX from filling the GPU
    found = None if options.checkpoint is None else checkpoint_tokenizer(options.checkpoint)
    if (given := options.tokenizer) is not None:
        own = load_prompt_tokenizer(given)
        if found is not None and not _are_copies(own, found):
            raise ValueError(f"the tokenizer {given} is not the checkpoint's; leave it out")
        if found is None or not own.is_bare:  # a bare copy lacks the settings that the model was trained with
            found = own
    if found is None:
        return None
    # With any end token, none is looked for.
    vocab_size = load_tokenizer(found.source, end_token=0).vocab_size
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
    if isinstance(allowed, Index) and (allowed.reading or Reading()).tokenizer is not None:
        make_token_map(allowed, tokenizer)  # which refuses an index that another tokenizer made


def load_model(options: ModelOptions, tokenizer: PromptTokenizer | None, task: Task) -> LoadedModel:
    if options.checkpoint is not None:
        code_tokens = CodeTokens.of_checkpoint(task.allowed, options, tokenizer)  # before any weight is read
        return load_weights(options, tokenizer, task).serving(task, code_tokens)
    model = _own_model(options.model, task)
    code_tokens = CodeTokens.make(task.allowed, offsets=model.offsets, token_map=model.token_map)
    if task.is_in_tokens:
        model = dataclasses.replace(model, offsets=0, token_map=None)
    backend = JaxBackend(model, task.mesh, task.options)
    # Only a model that writes a grammar's or an index's texts is known to give every token's logits.
    writes_text = task.allowed.end_token is not None and code_tokens.is_identity
    return LoadedModel(
        backend=backend,
        prompt_cache=None,
        tokenizer=tokenizer,
        code_tokens=code_tokens,
        vocab_size=model.vocab_size,
        max_prompt_tokens=MAX_PROMPT_TOKENS,
        takes_empty_prompt=True,
        prompt_ending=task.answer_prefix,
        identity=lambda: {"weights": backend.weights_digest()},
        text_room=TextRoom(length=task.length, max_prompt_tokens=MAX_PROMPT_TOKENS) if writes_text else None,
        refit=functools.partial(_refit_own, options),
    )


def _refit_own(options: ModelOptions, loaded: LoadedModel, task: Task) -> LoadedModel:
    """A factory may be slow, so it is called again only for other sizes."""
    has_same_sizes = loaded.code_tokens.table.shape == (task.allowed.length, task.allowed.vocab_size)
    return loaded if has_same_sizes else load_model(options, loaded.tokenizer, task)


def _own_model(given: object, task: Task) -> Model:
    if isinstance(given, Model):
        return given
    sizes: Index | Grammar | _IndexStandIn = task.allowed
    if task.reasoning is not None:
        sizes = _IndexStandIn(
            task.length, task.reasoning.tokenizer.vocab_size, task.reasoning.tokenizer.end_token
        )
    elif task.form is not None and isinstance(sizes, Index):
        sizes = _IndexStandIn(task.length, task.form.least_vocab_size(sizes), sizes.end_token)
    if given == UNTRAINED:
        return untrained_model(sizes.length, sizes.vocab_size)
    if not callable(given):
        raise ValueError(
            f"model must be a Model, a function that returns one, or {UNTRAINED!r}, not {given!r:.60}"
        )
    if not isinstance(model := given(sizes, task.mesh), Model):
        raise ValueError(
            f"the model's factory must return a static_dist.launch.Model, not {type(model).__name__}"
        )
    return model
