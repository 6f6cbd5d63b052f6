"""What the constraints on the device and on the host have in common."""

import abc
import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from numpy.typing import ArrayLike

from static_dist._base import Layout, static
from static_dist._constraint import PackedConstraint, Sizes


@dataclasses.dataclass(frozen=True)
class Grammar(PackedConstraint):
    """The token sequences whose text is in a language, each followed by the end token.

    Made by `from_regex`, `from_json_schema` and `from_lark`.
    """

    _grammar_sizes: Sizes = static()
    _placement: Layout = dataclasses.field(default=Layout(), kw_only=True, metadata={"static": True})

    @property
    def on_device(self) -> bool:
        """Whether masks are made on the devices. If not, each step calls back to the host."""
        return self.host_reason is None

    @property
    @abc.abstractmethod
    def host_reason(self) -> str | None:
        """Why this constraint runs on the host, or None if it does not."""

    def accepts(self, token_ids: ArrayLike) -> bool:
        """Whether these tokens are a whole, valid output, whatever `max_length` is.

        Args:
          token_ids: one list of tokens. End tokens may follow the text.
        """
        tokens = np.asarray(token_ids)
        if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
            raise ValueError(f"token_ids must be one list of integers, not {token_ids!r:.60}")
        text = tokens[: np.count_nonzero(tokens != self.end_token)].tolist()
        is_text = all(0 <= token < self.vocab_size and token != self.end_token for token in text)
        return is_text and self._accepts(text)

    @abc.abstractmethod
    def _accepts(self, tokens: list[int]) -> bool: ...

    @property
    def _sizes(self) -> Sizes:
        return self._grammar_sizes

    @property
    def _layout(self) -> Layout:
        return self._placement

    def needed_codes(self) -> int:
        assert self.end_token is not None
        return self.end_token + 1

    def _placed(self, layout: Layout, put: Callable[[np.ndarray], jax.Array]) -> "Grammar":
        copied = jax.tree.map(lambda table: put(np.asarray(table)), self)
        return dataclasses.replace(copied, _placement=layout)
