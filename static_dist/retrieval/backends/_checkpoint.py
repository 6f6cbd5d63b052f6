"""A Hugging Face checkpoint, run by `static_dist.models` or by PyTorch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from static_dist._base import optional
from static_dist._hub import PromptTokenizer, checkpoint_folders, fingerprint, read_settings
from static_dist._index import Index
from static_dist._search import NoConstraint
from static_dist.models import Checkpoint, load_checkpoint, page_reader
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._options import ModelOptions
from static_dist.retrieval._request import MAX_PROMPT_TOKENS
from static_dist.retrieval.backends import _torch
from static_dist.retrieval.backends._backend import Backend, LoadedModel, PromptCache, Task, TextRoom
from static_dist.retrieval.backends._jax import JaxBackend
from static_dist.retrieval.backends._prompt_pool import PromptPool

_MAX_TEXT_TOKENS = 64  # of a text among a request's candidates, with its end token


@dataclasses.dataclass(frozen=True, kw_only=True)
class _PromptRoom:
    """What a model's settings say about its prompts."""

    has_encoder: bool
    positions: int | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_PromptRoom":
        has_encoder = bool(config.get("is_encoder_decoder")) or config.get("model_type") == "t5"
        # GPT-2 calls it n_positions. So does T5, but its positions are relative, and that limits nothing.
        other_name = None if has_encoder else config.get("n_positions")
        of_text = config.get("text_config") or config
        return cls(has_encoder=has_encoder, positions=of_text.get("max_position_embeddings") or other_name)

    def decoder_prefix(self, task: Task) -> Sequence[int]:
        return task.answer_prefix if self.has_encoder else ()

    def max_prompt_tokens(self, task: Task) -> int:
        if not self.positions:
            return MAX_PROMPT_TOKENS
        if task.length + len(task.answer_prefix) >= self.positions:
            raise ValueError(
                f"an answer may have {task.length:,} tokens, and the model has {self.positions:,} positions; "
                "lower max_length, items_per_answer or reasoning_budget"
            )
        # An answer's last token is never read, so it needs no position.
        return min(
            self.positions if self.has_encoder else self.positions - task.length + 1, MAX_PROMPT_TOKENS
        )

    def longest_prompt(self, task: Task) -> int:
        """Under any index."""
        return min(self.positions or task.max_prompt_tokens, task.max_prompt_tokens)

    def text_room(self, task: Task) -> TextRoom:
        if not self.positions:
            return TextRoom(length=_MAX_TEXT_TOKENS, max_prompt_tokens=MAX_PROMPT_TOKENS)
        length = min(_MAX_TEXT_TOKENS, (self.positions - len(self.decoder_prefix(task))) // 2)
        prompt_tokens = self.positions if self.has_encoder else self.positions - length + 1
        return TextRoom(length=length, max_prompt_tokens=prompt_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """What is read once, whatever the index."""

    options: ModelOptions
    tokenizer: PromptTokenizer | None
    shape: _PromptRoom
    vocab_size: int
    prompt_cache: PromptCache
    make_backend: Callable[[Task, CodeTokens], Backend]

    def serving(self, task: Task, code_tokens: CodeTokens) -> LoadedModel:
        code_tokens = dataclasses.replace(code_tokens, model_tokens=self.vocab_size)
        # Codes that run past the model's last token mean wrong offsets, and then no item is spelled rightly.
        allowed = task.allowed
        runs_past = allowed.end_token is None and code_tokens.span > self.vocab_size
        if runs_past and isinstance(allowed, Index) and (lack := code_tokens.lack(allowed)):
            raise ValueError(lack)
        return LoadedModel(
            backend=self.make_backend(task, code_tokens),
            prompt_cache=self.prompt_cache,
            tokenizer=self.tokenizer,
            code_tokens=code_tokens,
            vocab_size=self.vocab_size,
            max_prompt_tokens=self.shape.max_prompt_tokens(task),
            takes_empty_prompt=False,
            prompt_ending=() if self.shape.has_encoder else task.answer_prefix,
            identity=self._identity,
            text_room=self.shape.text_room(task),
            refit=self._refit,
        )

    def _identity(self) -> dict[str, str]:
        assert self.options.checkpoint is not None
        files = " ".join(map(fingerprint, filter(None, checkpoint_folders(self.options.checkpoint))))
        return {
            "checkpoint": files,
            "dtype": self.options.dtype or "float32",
            "backend": self.options.backend,
        }

    def _refit(self, loaded: LoadedModel, task: Task) -> LoadedModel:
        found = CodeTokens.of_checkpoint(task.allowed, self.options, self.tokenizer)
        if not np.array_equal(found.table, loaded.code_tokens.table):
            return self.serving(task, found)
        return dataclasses.replace(
            loaded, code_tokens=dataclasses.replace(loaded.code_tokens, missing=found.missing)
        )


def load_weights(options: ModelOptions, tokenizer: PromptTokenizer | None, task: Task) -> Weights:
    name = options.checkpoint
    assert name is not None
    dtype = options.dtype or "float32"
    cache: PromptCache
    if options.backend == "torch":
        _torch.check_mesh(task.mesh)
        model = optional("static_dist.hf", "torch").load_model(name, dtype)
        config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
        shape = _PromptRoom.of(config.to_dict())
        vocab_size = len(model.get_input_embeddings().weight)
        cache = on_torch = _torch.CachedModel(model, task.prompt_cache_bytes, shape.longest_prompt(task))
        make_backend = functools.partial(_torch_backend, on_torch, shape)
    else:
        shape = _PromptRoom.of(read_settings(checkpoint_folders(name)[0] / "config.json"))
        checkpoint = load_checkpoint(
            name, mesh=task.mesh, dtype=dtype, decoder_prefix=shape.decoder_prefix(task)
        )
        vocab_size = checkpoint.vocab_size
        cache = pool = PromptPool(page_reader(checkpoint), task, shape.longest_prompt(task))
        make_backend = functools.partial(_jax_backend, checkpoint, pool, shape)
    return Weights(
        options=options,
        tokenizer=tokenizer,
        shape=shape,
        vocab_size=vocab_size,
        prompt_cache=cache,
        make_backend=make_backend,
    )


def _torch_backend(
    model: _torch.CachedModel, shape: _PromptRoom, task: Task, code_tokens: CodeTokens
) -> Backend:
    options = {**task.options, **({} if task.is_in_tokens else code_tokens.keywords())}
    return _torch.TorchBackend(model, options, shape.decoder_prefix(task))


def _jax_backend(
    checkpoint: Checkpoint, pool: PromptPool, shape: _PromptRoom, task: Task, code_tokens: CodeTokens
) -> Backend:
    if not task.is_in_tokens:
        normalize = task.options["normalize"]
        model = checkpoint.model(task.allowed, normalize=normalize, **code_tokens.keywords())
    else:
        model = checkpoint.model(NoConstraint(checkpoint.vocab_size, task.length))
    text_length = shape.text_room(task).length
    text_model = checkpoint.model(NoConstraint(checkpoint.vocab_size, text_length))
    programs = (pool.programs, code_tokens.digest(), code_tokens.table.shape, task.length, text_length)
    return JaxBackend(model, task.mesh, task.options, text_model, pool, programs)
