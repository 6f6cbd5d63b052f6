"""The keys of recent prompts, in pages on the model's device. For an encoder, the pages hold its output."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Sequence

import numpy as np
import torch
import transformers

from static_dist._base import PAGE_TOKENS, PageSlots, PromptCounters, count_pages, page_names, pages_within
from static_dist.hf._architectures import SHARING_TYPES

# Of some tokens: tensors [..., tokens, size]. Each layer's keys and then its values, or else the encoder's output.
States = list[torch.Tensor]
ReadPrompts = Callable[[list[np.ndarray], transformers.DynamicCache, int], torch.Tensor]


class PromptStates:
    """It has room for the `longest` prompt, whatever the budget. Pages take their memory as they come.

    Attributes:
      owners: for each prompt of the next call, as in `page_names`. Any further rows of that call are spare.
    """

    def __init__(self, model: transformers.PreTrainedModel, budget: int | None, longest: int):
        self.owners: Sequence[int | None] = ()
        self._page_bytes = PAGE_TOKENS * _numbers_a_token(model.config) * model.dtype.itemsize
        self.capacity = max(count_pages(longest), pages_within(budget, self._page_bytes))
        self._slots = PageSlots(self.capacity)
        self._pages: dict[int, States] = {}
        self._counters = PromptCounters()

    def counters(self) -> PromptCounters:
        return dataclasses.replace(self._counters, bytes=len(self._slots) * self._page_bytes)

    def clear(self) -> None:
        self._slots.clear()
        self._pages.clear()

    def read(
        self, prompts: list[np.ndarray], run: ReadPrompts
    ) -> tuple[torch.Tensor, transformers.DynamicCache]:
        """The logits after the prompts, and their cache, padded on the left.

        `run(prompts, cache, count)` gives the model the last `count` tokens of each. As all rows take as many, pages
        that several lack, and prompts that lack far more than most, are read beforehand.
        """
        names = [
            page_names(prompt, both_ways=False, owner=owner)
            for prompt, owner in zip(prompts, self.owners, strict=True)
        ]
        users = collections.Counter(name for own in names for name in own)
        lacking = []
        for prompt, own in zip(prompts, names, strict=True):
            found = self._count_found(own)
            shared = sum(users[name] > 1 for name in own)
            if found < shared:
                self._extend([prompt[: shared * PAGE_TOKENS]], [own[:shared]], run)
            self._count(prompt, found)
            lacking.append(len(own) - max(found, shared))
        for prompt, own, count in zip(prompts, names, lacking, strict=True):
            if count > 2 * statistics.median_low(lacking) + 1:
                self._extend([prompt], [own], run)
        return self._extend(prompts, names, run)

    def encode(
        self, prompts: list[np.ndarray], run: Callable[[list[np.ndarray]], torch.Tensor]
    ) -> torch.Tensor:
        """The encoder's output [B, tokens, size], padded on the right. `run` gives that for some of the prompts."""
        names = [
            page_names(prompt, both_ways=True, owner=owner)
            for prompt, owner in zip(prompts, self.owners, strict=True)
        ]
        outputs = {}
        new: dict[bytes, np.ndarray] = {}
        for prompt, own in zip(prompts, names, strict=True):
            is_kept = self._count_found(own) == len(own)
            self._count(prompt, len(own) if is_kept or own[0] in new else 0)
            if is_kept:
                (outputs[own[0]],) = self._joined(own)
            else:
                new[own[0]] = prompt
        if new:
            for (name, prompt), output in zip(new.items(), run(list(new.values())), strict=True):
                outputs[name] = output[: len(prompt)]
        for own in names:
            self._keep(own, [outputs[own[0]]])
        return torch.nn.utils.rnn.pad_sequence([outputs[own[0]] for own in names], batch_first=True)

    def _extend(
        self, prompts: list[np.ndarray], names: list[list[bytes]], run: ReadPrompts
    ) -> tuple[torch.Tensor, transformers.DynamicCache]:
        """The last token is always read, for its logits."""
        found = [own[: self._count_found(own)] for own in names]
        count = max(
            1, *(len(prompt) - len(own) * PAGE_TOKENS for prompt, own in zip(prompts, found, strict=True))
        )
        width = max(map(len, prompts))
        cache = transformers.DynamicCache()  # with no config, no layer drops keys beyond a window
        if count < width:
            known = {row: self._joined(own) for row, own in enumerate(found) if len(prompts[row]) > count}
            parts = [
                like.new_zeros((len(prompts), len(like), width - count, like.shape[-1]))
                for like in next(iter(known.values()))
            ]
            for row, states in known.items():
                for part, own in zip(parts, states, strict=True):
                    part[row, :, width - len(prompts[row]) :] = own[:, : len(prompts[row]) - count]
            for layer, (keys, values) in enumerate(zip(parts[::2], parts[1::2], strict=True)):
                cache.update(keys, values, layer)
        logits = run(prompts, cache, count)
        parts = [part for layer in cache.layers for part in (layer.keys, layer.values)]
        for row, own_names in enumerate(names):
            self._keep(own_names, [part[row, :, width - len(prompts[row]) :] for part in parts])
        return logits, cache

    def _count(self, prompt: np.ndarray, pages_found: int) -> None:
        hits = min(len(prompt), pages_found * PAGE_TOKENS)
        self._counters.hits += hits
        self._counters.misses += len(prompt) - hits

    def _count_found(self, names: list[bytes]) -> int:
        return next((place for place, name in enumerate(names) if name not in self._slots), len(names))

    def _joined(self, names: list[bytes]) -> States:
        pages = (self._pages[self._slots[name]] for name in names)
        return [torch.cat(parts, -2) for parts in zip(*pages, strict=True)]

    def _keep(self, names: list[bytes], states: States) -> None:
        try:
            new = self._slots.claim([names])
            for number, name in enumerate(names):
                if name in new:
                    tokens = slice(number * PAGE_TOKENS, (number + 1) * PAGE_TOKENS)
                    self._pages[self._slots[name]] = [part[..., tokens, :].clone() for part in states]
        except BaseException:  # pages have been claimed and not filled
            self.clear()
            raise


def _numbers_a_token(whole_config: transformers.PretrainedConfig) -> int:
    """In a page. Only models that use no pages lack these settings."""
    if whole_config.is_encoder_decoder:
        return getattr(whole_config, "hidden_size", 1)
    config = whole_config.get_text_config()
    if config.model_type not in SHARING_TYPES:
        return 1
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    groups = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return 2 * config.num_hidden_layers * groups * head_size
