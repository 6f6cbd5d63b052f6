"""Text in and text out, around the model and a search."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

import static_dist as sd
from examples.language import smollm
from static_dist import sharding


class Chat:
    def __init__(self, name: str):
        self.name, self.tokenizer = name, Tokenizer.from_file(smollm.model_file(name, "tokenizer.json"))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def prompt(self, *turns: str, opening: str = "") -> list[int]:
        """The user's and the assistant's turns by turns, in SmolLM2's format; then how the answer opens."""
        roles = ["user", "assistant"] * len(turns)
        text = "".join(
            f"<|im_start|>{role}\n{turn}<|im_end|>\n" for role, turn in zip(roles, turns, strict=False)
        )
        return self.encode(f"{text}<|im_start|>assistant\n{opening}")

    def search(
        self, method: Callable[..., Any], allowed: Any, prompts: Sequence[list[int]], **options: Any
    ) -> sd.SearchResult:
        """`method` is `sd.beam_search` or `sd.sample`, and `allowed` an index or a constraint."""
        constraint = sharding.place(allowed) if isinstance(allowed, sd.Index) else allowed
        model, lengths = (
            smollm.load(self.name, constraint.length),
            np.array([len(p) for p in prompts], np.int32),
        )
        padded = np.array([prompt + [0] * (lengths.max() - len(prompt)) for prompt in prompts], np.int32)

        @jax.jit
        def run(params: Any, constraint: sd.Constraint, padded: jax.Array, lengths: jax.Array) -> Any:
            logits, shared, cache = model.prefill(params, padded, lengths)
            return method(model.step, shared, cache, constraint, logits, reorder=model.reorder, **options)

        return jax.device_get(run(model.params, constraint, padded, lengths))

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
