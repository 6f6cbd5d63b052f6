"""Which of the model's tokens stands for each of the index's codes."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._catalog import Reading
from static_dist._constraint import Constraint
from static_dist._hub import PromptTokenizer, require_tokenizer
from static_dist._index import Index, MissingTokensError, check_offsets, check_trained_for, make_token_map
from static_dist.grammar import Grammar
from static_dist.retrieval._options import ModelOptions


@dataclasses.dataclass(frozen=True)
class CodeTokens:
    """A `TokenLayout` on the host, with the number of codes that it is for."""

    layout: TokenLayout
    vocab_size: int
    model_tokens: int | None = None  # how many the model has logits for, if that is known
    missing: str | None = None  # says which token the tokenizer lacks, of those that items use

    @classmethod
    def make(
        cls,
        allowed: Index | Constraint,
        *,
        offsets: int | Sequence[int] = 0,
        token_map: ArrayLike | None = None,
    ) -> "CodeTokens":
        return cls(TokenLayout.of(offsets, token_map, allowed.length, allowed.vocab_size), allowed.vocab_size)

    @classmethod
    def of_checkpoint(
        cls, allowed: Index | Grammar, options: ModelOptions, tokenizer: PromptTokenizer | None
    ) -> "CodeTokens":
        token_format = options.token_format
        level_offsets = options.level_offsets
        reading = (allowed.reading if isinstance(allowed, Index) else None) or Reading()
        if isinstance(allowed, Grammar) or reading.tokenizer is not None:
            if token_format is not None or level_offsets is not None:
                raise ValueError(
                    "token_format and level_offsets are for codes, and these are a tokenizer's tokens"
                )
            require_tokenizer(tokenizer, "a grammar or an index of text")
            return cls.make(allowed)
        if tokenizer is not None:
            check_trained_for(allowed, tokenizer.trained_for)
            if token_format is None and level_offsets is None and reading.code_formats is None:
                token_format = tokenizer.trained_for.get("token_format")
        if level_offsets is not None:
            if token_format is not None:
                raise ValueError("give only one of token_format and level_offsets")
            code_tokens = cls.make(allowed, offsets=level_offsets)
            if tokenizer is not None:
                check_offsets(allowed, tokenizer, code_tokens.layout.offsets)
            return code_tokens
        if token_format is None and reading.code_formats is None and reading.level_offsets:
            return cls.make(allowed, offsets=reading.level_offsets)  # the catalog held the tokens
        tokenizer = require_tokenizer(tokenizer, "without level_offsets, finding the codes' tokens")
        try:
            return cls.make(allowed, token_map=make_token_map(allowed, tokenizer, token_format))
        except MissingTokensError as error:  # if few items use them, those are withheld
            return dataclasses.replace(cls.make(allowed, token_map=error.token_map), missing=str(error))

    @functools.cached_property
    def table(self) -> np.ndarray:
        """int [length, vocab_size]: each code's token, or -1."""
        shape = (len(self.layout.offsets), self.vocab_size)
        return np.broadcast_to(self.layout.host_table(self.vocab_size), shape)

    @property
    def is_identity(self) -> bool:
        """Whether the codes are the model's own tokens, as those of a text are."""
        return self.layout.table is None and not any(self.layout.offsets)

    @property
    def span(self) -> int:
        """One more than the largest token of any code."""
        return self.layout.table_width or max(self.layout.offsets) + self.vocab_size

    def without(self, tokens: Sequence[int], cause: str) -> "CodeTokens":
        """As if the model lacked these, for that cause."""
        table = self.layout.host_table(self.vocab_size)
        layout = TokenLayout.of(0, np.where(np.isin(table, tokens), -1, table), *self.table.shape)
        return dataclasses.replace(self, layout=layout, missing=self.missing or cause)

    def keywords(self) -> dict[str, Any]:
        """For `beam_search`, and whatever else takes these two."""
        return {"offsets": self.layout.offsets, "token_map": self.layout.table}

    def of(self, codes: Sequence[int]) -> list[int]:
        """The tokens of one ID."""
        return self.table[np.arange(len(codes)), list(codes)].tolist() if len(codes) else []

    @functools.cached_property
    def spellable(self) -> np.ndarray:
        """bool [length, vocab_size]: the codes that the model has a token for."""
        return (self.table >= 0) & (self.table < (self.model_tokens or self.span))

    def can_spell(self, codes: Sequence[int]) -> bool:
        return self._spells_all or bool(self.spellable[np.arange(len(codes)), list(codes)].all())

    @functools.cached_property
    def _spells_all(self) -> bool:
        return bool(self.spellable.all())

    def lack(self, index: Index) -> str | None:
        """What the model lacks, if it has no token for some code that an item uses."""
        if self._spells_all or not (lacking := index.codes_in_use() & ~self.spellable).any():
            return None
        if (token := self.table[lacking].max()) >= 0:
            return (
                f"items use the token {token:,}, but the model has {self.model_tokens:,} tokens; check level_offsets, "
                "or after adding tokens, call resize_token_embeddings and save the checkpoint again"
            )
        level, code = np.argwhere(lacking)[0]
        return self.missing or f"the model has no token for the code {code}, which items use at level {level}"

    def digest(self) -> str:
        table = None if self.layout.table is None else self.layout.table.tolist()
        return hashlib.sha256(repr((self.layout.offsets, table)).encode()).hexdigest()
