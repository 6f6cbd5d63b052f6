"""A JAX model of the user's own: a `Model`, or a function that makes one."""

import dataclasses
from collections.abc import Callable

from static_dist._hub import PromptTokenizer
from static_dist._search import Model
from static_dist.retrieval._code_tokens import CodeTokens
from static_dist.retrieval._request_values import MAX_PROMPT_TOKENS
from static_dist.retrieval.backends._backend import LoadedModel, Task, TextRoom
from static_dist.retrieval.backends._jax import JaxBackend


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """What a factory gets in the index's place when the model reasons first."""

    length: int
    vocab_size: int
    end_token: int


@dataclasses.dataclass(frozen=True)
class FactorySource:
    model: Model | Callable[..., Model]
    tokenizer: PromptTokenizer | None

    def load(self, task: Task) -> LoadedModel:
        model = self._make(task)
        code_tokens = CodeTokens.make(task.allowed, offsets=model.offsets, token_map=model.token_map)
        if task.reasoning is not None:  # the constraint then turns codes into tokens itself
            model = dataclasses.replace(model, offsets=0, token_map=None)
        backend = JaxBackend(model, task.mesh, task.options)
        # Only a model that writes a grammar's or an index's texts is known to give every token's logits.
        text_room = TextRoom(length=task.length, max_prompt_tokens=MAX_PROMPT_TOKENS)
        writes_text = task.allowed.end_token is not None and code_tokens.is_identity
        return LoadedModel(
            backend=backend,
            code_tokens=code_tokens,
            vocab_size=model.vocab_size,
            max_prompt_tokens=MAX_PROMPT_TOKENS,
            prompt_ending=task.answer_prefix,
            identity=lambda: {"weights": backend.weights_digest()},
            text_room=text_room if writes_text else None,
            refit=self._refit,
        )

    def _refit(self, loaded: LoadedModel, task: Task) -> LoadedModel:
        """A factory may be slow, so it is called again only for other sizes."""
        has_same_sizes = loaded.code_tokens.table.shape == (task.allowed.length, task.allowed.vocab_size)
        return loaded if has_same_sizes else self.load(task)

    def _make(self, task: Task) -> Model:
        if isinstance(self.model, Model):
            return self.model
        if not callable(self.model):
            raise ValueError(f"model must be a Model or a function that returns one, not {self.model!r:.60}")
        if task.reasoning is None:
            model = self.model(task.allowed, task.mesh)
        else:
            tokenizer = task.reasoning.tokenizer
            model = self.model(_Sizes(task.length, tokenizer.vocab_size, tokenizer.end_token), task.mesh)
        if not isinstance(model, Model):
            raise ValueError(
                f"the model's factory must return a static_dist.launch.Model, not {type(model).__name__}"
            )
        return model
