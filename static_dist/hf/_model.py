"""A transformers model as the search calls it, and the shortcuts that are safe for its architecture."""

import contextlib
import copy
import dataclasses
import inspect
import math
from collections.abc import Iterator

import torch
import transformers

from static_dist.hf._architectures import PLAIN_OUTPUT_TYPES, SHARING_TYPES, STATE_IN_MODULES_TYPES
from static_dist.hf._prompt_cache import PromptStates

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # it depends on the release and the model


@dataclasses.dataclass(frozen=True)
class WithPromptCache:
    """Stands for a model whose weights never change."""

    model: torch.nn.Module
    prompt_cache: PromptStates


class TorchModel:
    """`outer` is what the user passed, which may wrap the transformers model, as PEFT and `torch.compile` do."""

    def __init__(self, outer: torch.nn.Module | WithPromptCache):
        self.prompt_cache = None
        if isinstance(outer, WithPromptCache):
            outer, self.prompt_cache = outer.model, outer.prompt_cache
        modules = outer.modules() if isinstance(outer, torch.nn.Module) else ()
        inner = next((each for each in modules if isinstance(each, transformers.PreTrainedModel)), None)
        if inner is None or not inner.can_generate():
            raise ValueError(
                "model must be a transformers model with a language-model head, such as AutoModelForCausalLM "
                f"and AutoModelForSeq2SeqLM give, not {type(outer).__name__}"
            )
        if getattr(getattr(outer, "active_peft_config", None), "is_prompt_learning", False):
            raise ValueError("adapters that learn a prompt are not supported; use hf.LogitsProcessor")
        self.outer = outer
        self.inner = inner
        self.config = inner.config.get_text_config(decoder=True)
        self.is_encoder_decoder = bool(inner.config.is_encoder_decoder)
        self.device = inner.device
        self._arguments = _forward_arguments(type(inner))
        self._cache_argument = next((name for name in self._arguments if name in _CACHE_ARGUMENTS), None)
        if inner.config.model_type in STATE_IN_MODULES_TYPES:
            self._cache_argument = None

    @property
    def takes_left_padding(self) -> bool:
        """Other models may lack position ids, count them from elsewhere than 0, or carry padding in a recurrence."""
        return self.inner.config.model_type in SHARING_TYPES and "position_ids" in self._arguments

    @property
    def max_positions(self) -> int | None:
        """The size of the model's table of positions, if it has one. Rotary positions have no hard limit."""
        if getattr(self.config, "rope_parameters", None):
            return None
        limit = getattr(self.config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def rescaled_from(self) -> float:
        """The length from which the rotary positions of a call depend on its longest text."""
        return min([math.inf, *self.rope_switches("dynamic"), *self.rope_switches("longrope")])

    def rope_switches(self, rope_type: str) -> list[int]:
        """The lengths past which the layers with this type of scaling change their rates."""
        parameters = getattr(self.config, "rope_parameters", None) or {}
        by_layer_type = [each for each in parameters.values() if isinstance(each, dict)] or [parameters]
        scaled = [each for each in by_layer_type if each.get("rope_type") == rope_type]
        if rope_type == "longrope":
            return [each["original_max_position_embeddings"] for each in scaled]
        return [self.config.max_position_embeddings for _ in scaled]

    def forget_rope_scaling(self) -> None:
        """transformers keeps the `dynamic` rates of the longest text that it has seen, even from earlier calls."""
        for module in self.inner.modules():
            for name in [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                setattr(module, name, 0)

    def __call__(
        self, cache: transformers.Cache | None, count: int, **inputs: object
    ) -> tuple[torch.Tensor, transformers.Cache | None]:
        """The logits [rows, count, columns] after the last `count` tokens, and the cache if the model keeps one."""
        if "logits_to_keep" in self._arguments:
            inputs["logits_to_keep"] = count
        if "use_cache" in self._arguments:
            inputs["use_cache"] = self._cache_argument is not None
        if self._cache_argument is not None:
            inputs[self._cache_argument] = cache
        output = self.outer(**inputs, return_dict=True)
        caches = [value for value in output.values() if isinstance(value, transformers.Cache)]
        return output.logits[:, -count:], caches[0] if caches and self._cache_argument else None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns off dropout and gradients, and then leaves each module in the mode that it was in."""
        training = [module for module in self.outer.modules() if module.training]
        for module in training:
            module.training = False
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True

    def can_share_prompt(self, positions: int) -> bool:
        """Whether a mask of our own can stand in for the model's, in sequences of up to `positions` tokens."""
        window = getattr(self.config, "sliding_window", None)
        return (
            self._is_stock(SHARING_TYPES)
            and self.config._attn_implementation in ("sdpa", "eager")
            and (not window or positions <= window)
        )

    @property
    def keeps_plain_keys(self) -> bool:
        """Whether its state is each token's keys and values, which do not depend on the padding before them."""
        return self._is_stock(SHARING_TYPES) and self.takes_left_padding

    @property
    def has_plain_encoder(self) -> bool:
        """Whether the decoder takes nothing from its encoder but a state for each token."""
        return self._is_stock(("t5", "mt5", "umt5", "bart", "mbart"))

    def plain_output_layer(self) -> torch.nn.Linear | None:
        """The output layer, if leaving out some of its rows would change no other logit."""
        layer = self.inner.get_output_embeddings()
        plain = (
            self.outer is self.inner
            and self._is_stock(PLAIN_OUTPUT_TYPES)
            and type(layer) is torch.nn.Linear
            and type(layer.weight) is torch.nn.Parameter
            and any(child is layer for child in self.inner.children())
            and not _is_hooked(layer)
            and not _is_hooked(self.inner)
        )
        return layer if plain else None

    def with_output_rows(self, rows: torch.Tensor) -> "TorchModel":
        """A model that gives only the logits of `rows`. It shares all other weights, and this one is unchanged."""
        whole = self.plain_output_layer()
        assert whole is not None
        part = torch.nn.Linear(whole.in_features, len(rows), bias=whole.bias is not None, device="meta")
        for name, parameter in whole.named_parameters():
            setattr(part, name, torch.nn.Parameter(parameter[rows.to(parameter.device)], requires_grad=False))
        model = copy.copy(self.inner)
        model._modules = {name: part if child is whole else child for name, child in model._modules.items()}
        return TorchModel(WithPromptCache(model, self.prompt_cache) if self.prompt_cache else model)

    def _is_stock(self, model_types: tuple[str, ...]) -> bool:
        """Whether it is one of these types, and runs transformers' own code for it."""
        own_code = type(self.inner).forward.__module__.startswith("transformers.")
        return own_code and self.inner.config.model_type in model_types


def _is_hooked(module: torch.nn.Module) -> bool:
    """accelerate replaces a module's `forward`, and `Module.compile` its call."""
    replaced = "forward" in vars(module) or module._compiled_call_impl is not None
    return replaced or bool(module._forward_hooks or module._forward_pre_hooks)


def _forward_arguments(model_class: type) -> list[str]:
    """What `forward` takes. A subclass is taken to pass its `**kwargs` on to its base."""
    names: list[str] = []
    for each in model_class.__mro__:
        if "forward" in vars(each):
            parameters = inspect.signature(vars(each)["forward"]).parameters
            names += parameters
            if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
                break
    return names
