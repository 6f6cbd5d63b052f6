"""A Hugging Face checkpoint, run by `static_dist.models` or by PyTorch."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from static_dist._index import Index
from static_dist.models import _fingerprint as fingerprint, _local_folder as local_folder, load_checkpoint
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._requests import MAX_PROMPT_TOKENS
from static_dist.retrieval.backends import _torch
from static_dist.retrieval.backends._backend import Backend, LoadedModel, Task
from static_dist.retrieval.backends._jax import JaxBackend
from static_dist.retrieval.prompts._tokenizer import PromptTokenizer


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
        return cls(has_encoder=has_encoder, positions=config.get("max_position_embeddings") or other_name)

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointSource:
    name: str | os.PathLike[str]
    backend: str
    dtype: str
    tokenizer: PromptTokenizer | None
    code_tokens: CodeTokens

    def load(self, task: Task) -> LoadedModel:
        return self._load_torch(task) if self.backend == "torch" else self._load_jax(task)

    def _load_jax(self, task: Task) -> LoadedModel:
        shape = _Shape.of(_read_config(local_folder(self.name)))
        checkpoint = load_checkpoint(
            self.name, mesh=task.mesh, dtype=self.dtype, decoder_prefix=shape.decoder_prefix(task)
        )
        self._check_codes(task, checkpoint.vocab_size)
        if task.reasoning is None:
            normalize = task.options["normalize"]
            model = checkpoint.model(task.constraint, normalize=normalize, **self.code_tokens.keywords())
        else:
            model = checkpoint.model(
                task.reasoning.before(task.constraint, self.code_tokens, checkpoint.vocab_size)
            )
        backend = JaxBackend(model, task.mesh, task.options)
        return self._loaded(
            backend, task, shape, vocab_size=checkpoint.vocab_size, folders=[checkpoint.folder]
        )

    def _load_torch(self, task: Task) -> LoadedModel:
        _torch.check_mesh(task.mesh)
        model, folders = _torch.load_torch_model(self.name, self.dtype)
        config = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
        shape = _Shape.of(config.to_dict())
        vocab_size = model.get_input_embeddings().num_embeddings
        self._check_codes(task, vocab_size)
        # With reasoning, the constraint turns codes into tokens itself.
        options = {**task.options, **({} if task.reasoning else self.code_tokens.keywords())}
        backend = _torch.TorchBackend(model, options, shape.decoder_prefix(task))
        return self._loaded(backend, task, shape, vocab_size=vocab_size, folders=folders)

    def _check_codes(self, task: Task, vocab_size: int) -> None:
        if isinstance(task.allowed, Index):
            self.code_tokens.check_fit(task.allowed, vocab_size)

    def _loaded(
        self, backend: Backend, task: Task, shape: _Shape, *, vocab_size: int, folders: Sequence[Path]
    ) -> LoadedModel:
        def identity() -> dict[str, str]:
            return {
                "checkpoint": " ".join(map(fingerprint, folders)),
                "dtype": self.dtype,
                "backend": self.backend,
            }

        return LoadedModel(
            backend=backend,
            code_tokens=self.code_tokens,
            vocab_size=vocab_size,
            max_prompt_tokens=shape.max_prompt_tokens(task),
            prompt_ending=() if shape.has_encoder else task.answer_prefix,
            identity=identity,
        )


def _read_config(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, TypeError):  # `load_checkpoint` says what is wrong with it
        return dict(json.loads((folder / "config.json").read_bytes()))
    return {}
