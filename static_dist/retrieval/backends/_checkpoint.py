"""A Hugging Face checkpoint, run by `static_dist.models` or by PyTorch."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from static_dist._base import optional
from static_dist._hub import PromptTokenizer, checkpoint_folders, fingerprint, read_settings
from static_dist._index import Index
from static_dist._search import NoConstraint
from static_dist.grammar import Grammar
from static_dist.models import Checkpoint, load_checkpoint
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._request_values import MAX_PROMPT_TOKENS
from static_dist.retrieval.backends import _torch
from static_dist.retrieval.backends._backend import Backend, LoadedModel, Task, TextRoom
from static_dist.retrieval.backends._jax import JaxBackend

_MAX_TEXT_TOKENS = 64  # of a text among a request's candidates, with its end token


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Shape:
    """What a model's settings say about its prompts."""

    has_encoder: bool
    positions: int | None

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "_Shape":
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
                "lower max_length or reasoning_budget"
            )
        # An answer's last token is never read, so it needs no position.
        return min(
            self.positions if self.has_encoder else self.positions - task.length + 1, MAX_PROMPT_TOKENS
        )

    def text_room(self, task: Task) -> TextRoom:
        if not self.positions:
            return TextRoom(length=_MAX_TEXT_TOKENS, max_prompt_tokens=MAX_PROMPT_TOKENS)
        length = min(_MAX_TEXT_TOKENS, (self.positions - len(self.decoder_prefix(task))) // 2)
        prompt_tokens = self.positions if self.has_encoder else self.positions - length + 1
        return TextRoom(length=length, max_prompt_tokens=prompt_tokens)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Weights:
    """What is read once, whatever the index."""

    shape: _Shape
    vocab_size: int
    make_backend: Callable[[Task, CodeTokens], Backend]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointSource:
    name: str | os.PathLike[str]
    backend: str
    dtype: str
    tokenizer: PromptTokenizer | None
    code_tokens: CodeTokens
    find_code_tokens: Callable[[Index | Grammar], CodeTokens]  # for another index

    def load(self, task: Task) -> LoadedModel:
        weights = self._load_torch(task) if self.backend == "torch" else self._load_jax(task)
        return self._loaded(weights, task, self.code_tokens)

    def _load_jax(self, task: Task) -> _Weights:
        shape = _Shape.of(read_settings(checkpoint_folders(self.name)[0] / "config.json"))
        checkpoint = load_checkpoint(
            self.name, mesh=task.mesh, dtype=self.dtype, decoder_prefix=shape.decoder_prefix(task)
        )
        return _Weights(
            shape=shape,
            vocab_size=checkpoint.vocab_size,
            make_backend=functools.partial(_jax_backend, checkpoint, shape),
        )

    def _load_torch(self, task: Task) -> _Weights:
        _torch.check_mesh(task.mesh)
        model = optional("static_dist.hf", "torch").load_model(self.name, self.dtype)
        config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
        shape = _Shape.of(config.to_dict())

        def make_backend(task: Task, code_tokens: CodeTokens) -> Backend:
            # With reasoning, the constraint turns codes into tokens itself.
            options = {**task.options, **({} if task.reasoning else code_tokens.keywords())}
            return _torch.TorchBackend(model, options, shape.decoder_prefix(task))

        vocab_size = len(model.get_input_embeddings().weight)
        return _Weights(shape=shape, vocab_size=vocab_size, make_backend=make_backend)

    def _loaded(self, weights: _Weights, task: Task, code_tokens: CodeTokens) -> LoadedModel:
        def identity() -> dict[str, str]:
            return {
                "checkpoint": " ".join(
                    fingerprint(folder) for folder in checkpoint_folders(self.name) if folder
                ),
                "dtype": self.dtype,
                "backend": self.backend,
            }

        code_tokens = dataclasses.replace(code_tokens, model_tokens=weights.vocab_size)
        _check_codes(task, code_tokens)
        return LoadedModel(
            backend=weights.make_backend(task, code_tokens),
            code_tokens=code_tokens,
            vocab_size=weights.vocab_size,
            max_prompt_tokens=weights.shape.max_prompt_tokens(task),
            prompt_ending=() if weights.shape.has_encoder else task.answer_prefix,
            identity=identity,
            text_room=weights.shape.text_room(task),
            refit=functools.partial(self._refit, weights),
        )

    def _refit(self, weights: _Weights, loaded: LoadedModel, task: Task) -> LoadedModel:
        code_tokens = self.find_code_tokens(task.allowed)
        if not code_tokens.equals(loaded.code_tokens):
            return self._loaded(weights, task, code_tokens)
        return dataclasses.replace(
            loaded, code_tokens=dataclasses.replace(loaded.code_tokens, missing=code_tokens.missing)
        )


def _jax_backend(checkpoint: Checkpoint, shape: _Shape, task: Task, code_tokens: CodeTokens) -> Backend:
    if task.reasoning is None:
        normalize = task.options["normalize"]
        model = checkpoint.model(task.allowed, normalize=normalize, **code_tokens.keywords())
    else:
        model = checkpoint.model(NoConstraint(checkpoint.vocab_size, task.length))
    text_model = checkpoint.model(NoConstraint(checkpoint.vocab_size, shape.text_room(task).length))
    return JaxBackend(model, task.mesh, task.options, text_model)


def _check_codes(task: Task, code_tokens: CodeTokens) -> None:
    """Codes that run past the model's last token mean wrong offsets, and then no item is spelled rightly."""
    is_fixed = isinstance(task.allowed, Index) and task.allowed.end_token is None
    if (
        is_fixed
        and code_tokens.span > (code_tokens.model_tokens or 0)
        and (lack := code_tokens.lack(task.allowed))
    ):
        raise ValueError(lack)
