"""Text in and text out, around the model and a search."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

import static_dist as sd
from static_dist import models, sharding

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Chat:
    def __init__(self, name: str):
        self.checkpoint = models.load_checkpoint(name)
        self.tokenizer = Tokenizer.from_file(str(self.checkpoint.folder / "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, *turns: str) -> list[int]:
        """A conversation in SmolLM2's format. The user speaks first, and the assistant is to speak next."""
        spoken = zip(itertools.cycle(["user", "assistant"]), turns)
        text = "".join(f"<|im_start|>{role}\n{turn}<|im_end|>\n" for role, turn in spoken)
        return self.encode(f"{text}<|im_start|>assistant\n")

    def search(
        self,
        method: Callable[..., sd.SearchResult],
        allowed: sd.Index | sd.Constraint,
        prompts: Sequence[list[int]],
        **options: Any,
    ) -> sd.SearchResult:
        """`method` is `sd.beam_search` or `sd.sample`, and `options` are its keywords."""
        constraint = sharding.place(allowed) if isinstance(allowed, sd.Index) else allowed
        model = self.checkpoint.model(constraint)
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32)
        logits, shared, cache = model.prefill(model.params, padded, lengths)
        result = method(
            model.step,
            shared,
            cache,
            constraint,
            logits,
            reorder=model.reorder,
            step_many=model.step_many,
            **options,
        )
        return jax.device_get(result)

    def texts(self, result: sd.SearchResult) -> list[list[str]]:
        """For each request, its valid results."""
        return [
            [
                self.tokenizer.decode(row[:length].tolist())
                for row, length in zip(rows, lengths, strict=True)
                if length
            ]
            for rows, lengths in zip(result.tokens, result.lengths, strict=True)
        ]
