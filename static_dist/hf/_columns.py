"""Cuts a model's logits down to the columns that the search needs, before they leave the model's device."""

import dataclasses
import enum

import jax
import numpy as np
import torch

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint
from static_dist._search import check_logits


class Others(enum.Enum):
    """What a search needs of the logits that are no code's."""

    NOTHING = enum.auto()
    TOTAL = enum.auto()  # their log-sum-exp, which goes in one last column
    EACH = enum.auto()


def check_model_size(constraint: PackedConstraint, layout: TokenLayout, model_size: int) -> None:
    shape = jax.ShapeDtypeStruct((model_size,), np.float32)
    check_logits("the model's logits", shape, (), constraint, layout, range(constraint.length))  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Columns:
    """The logits that the search sees. It takes their columns for the model's tokens."""

    tokens: torch.Tensor  # int64 [columns]: the model's token for each column
    layout: TokenLayout  # each code's column
    others: Others

    @classmethod
    def choose(
        cls, constraint: PackedConstraint, layout: TokenLayout, model_size: int, others: Others
    ) -> "Columns":
        check_model_size(constraint, layout, model_size)
        every_column = cls(torch.arange(model_size), layout, Others.EACH)
        if others is Others.EACH or 2 * constraint.vocab_size > model_size:
            return every_column
        table = layout.host_table(constraint.vocab_size, model_size)
        tokens = np.unique(table[table >= 0]).astype(np.int64)
        if not len(tokens):
            return every_column
        columns = np.where(table >= 0, np.searchsorted(tokens, table), -1)
        narrow = TokenLayout.of(0, columns, constraint.length, constraint.vocab_size)
        return cls(torch.from_numpy(tokens), narrow, others)

    def select(self, logits: torch.Tensor) -> torch.Tensor:
        """These columns of the model's `logits` [..., model vocabulary], which may be overwritten."""
        if self.others is Others.EACH:
            return logits
        tokens = self.tokens.to(logits.device)
        of_codes = logits.index_select(-1, tokens).float()
        if self.others is Others.NOTHING:
            return of_codes
        rest = logits.float().index_fill_(-1, tokens, -torch.inf)
        # This is `logsumexp` in place: that would allocate two more arrays of the whole size.
        peak = rest.amax(-1, keepdim=True).nan_to_num_(posinf=0, neginf=0)
        total = rest.sub_(peak).exp_().sum(-1, keepdim=True).log_().add_(peak)
        return torch.cat([of_codes, total], -1)
