"""Which of the model's tokens stands for each of the index's codes."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from static_dist._base import per_level
from static_dist._index import Index


@dataclasses.dataclass(frozen=True)
class CodeTokens:
    offsets: tuple[int, ...]  # one for each level
    table: np.ndarray | None  # int [length, vocab_size], in place of the offsets

    @classmethod
    def make(
        cls, length: int, *, offsets: int | Sequence[int] = 0, token_map: ArrayLike | None = None
    ) -> "CodeTokens":
        table = None if token_map is None else np.asarray(token_map)
        return cls(per_level("offsets", offsets, length, 0), table)

    @property
    def is_identity(self) -> bool:
        """Whether the codes are the model's own tokens, as those of a text are."""
        return self.table is None and not any(self.offsets)

    def keywords(self) -> dict[str, Any]:
        """For `beam_search`, and whatever else takes these two."""
        return {"offsets": self.offsets, "token_map": self.table}

    def of(self, codes: Sequence[int]) -> list[int]:
        """The tokens of one ID."""
        if self.table is None:
            return [code + offset for code, offset in zip(codes, self.offsets, strict=False)]
        return self.table[np.minimum(np.arange(len(codes)), len(self.table) - 1), codes].tolist()

    def span(self, vocab_size: int) -> int:
        """One more than the largest token of any of `vocab_size` codes."""
        return max(self.offsets) + vocab_size if self.table is None else int(self.table.max()) + 1

    def check_fit(self, index: Index, model_tokens: int) -> None:
        """The model must have the token of every code that an item uses."""
        if self.span(index.vocab_size) <= model_tokens:
            return
        used = index._codes_in_use()
        table = np.add.outer(self.offsets, np.arange(index.vocab_size)) if self.table is None else self.table
        if (token := np.broadcast_to(table, used.shape)[used].max(initial=0)) >= model_tokens:
            raise ValueError(
                f"items use the token {token:,}, but the model has {model_tokens:,} tokens; check level_offsets, "
                "or after adding tokens, call resize_token_embeddings and save the checkpoint again"
            )

    def digest(self) -> str:
        table = None if self.table is None else self.table.tolist()
        return hashlib.sha256(repr((self.offsets, table)).encode()).hexdigest()
