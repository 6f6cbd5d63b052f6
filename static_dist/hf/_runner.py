"""A PyTorch model at work on one batch, behind NumPy arrays."""

import copy

import jax
import numpy as np
import torch

from static_dist._base import TokenLayout
from static_dist._constraint import PackedConstraint
from static_dist._search import MOST_LOGITS_A_CALL
from static_dist.hf._columns import Columns, Others
from static_dist.hf._decoders import choose_decoder
from static_dist.hf._model import TorchModel


class Runner:
    """Making one runs the prompts.

    Attributes:
      first_logits: float32 [batch, 1, columns].
      layout: where the codes lie among the columns of the logits that this gives.
      calls: of the model, since the prompts.
    """

    def __init__(
        self,
        model: TorchModel,
        prompts: list[np.ndarray],
        prefix: np.ndarray,
        constraint: PackedConstraint,
        layout: TokenLayout,
        *,
        others: Others,
        beams: int,
    ):
        if not all(getattr(array, "is_fully_addressable", True) for array in jax.tree.leaves(constraint)):
            raise ValueError(
                "a PyTorch model runs in one process: place the constraint on that process's devices"
            )
        self._model = model
        longest = max(len(prompt) for prompt in prompts)
        self._positions = len(prefix) if model.is_encoder_decoder else longest + len(prefix)
        self._check_room(max(longest, self._positions))

        self._has_narrow_output = False
        output_layer = model.plain_output_layer()
        if output_layer is not None:
            self._columns = Columns.choose(constraint, layout, len(output_layer.weight), others)
            if self._columns.others is Others.NOTHING:
                model = model.with_output_rows(self._columns.tokens)
                self._has_narrow_output = True
        self._rows = len(prompts)
        # The engine fills up a batch with copies of its last request, which the model need not see.
        self._used = len(model.prompt_cache.owners) if model.prompt_cache else len(prompts)
        self._decoder = choose_decoder(
            model, prompts[: self._used], prefix, beams=beams, length=constraint.length
        )
        logits = self._decoder.start()
        if output_layer is None:
            self._columns = Columns.choose(constraint, layout, logits.shape[-1], others)

        self._logits_a_token = len(prompts) * beams * logits.shape[-1]
        self.first_logits = self._to_host(logits)[:, :, 0]
        self.layout = self._columns.layout
        self.calls = 0

    def fork(self) -> "Runner":
        """A runner that goes on from here, and leaves this one's cache as it is."""
        runner = copy.copy(self)
        runner._decoder = self._decoder.fork()
        return runner

    def most_tokens(self) -> int:
        """How many tokens each beam may get in the next call."""
        if not self._decoder.takes_several_tokens():
            return 1
        most = MOST_LOGITS_A_CALL // self._logits_a_token
        if self._model.max_positions is not None:
            most = min(most, self._model.max_positions - self._positions)
        return max(1, most)

    def step(self, parents: jax.Array | np.ndarray, columns: jax.Array | np.ndarray) -> np.ndarray:
        """float32 [B, K, T, columns]: the logits after the tokens that `columns` [B, K, T] stand for."""
        self._positions += columns.shape[-1]
        self._check_room(self._positions)
        self.calls += 1
        # A tail may hold a code that the model lacks. Its beam is lost there, so any token will do.
        tokens = self._columns.tokens.numpy().take(np.asarray(columns)[: self._used], mode="clip")
        device = self._model.device
        logits = self._decoder.step(
            torch.from_numpy(np.array(parents, np.int64)[: self._used]).to(device),
            torch.from_numpy(tokens).to(device),
        )
        return self._to_host(logits)

    def _to_host(self, logits: torch.Tensor) -> np.ndarray:
        if not self._has_narrow_output:
            logits = self._columns.select(logits)
        found = logits.cpu().float().numpy()
        spare = self._rows - self._used
        return np.concatenate([found, found[-1:].repeat(spare, 0)]) if spare else found

    def _check_room(self, positions: int) -> None:
        limit = self._model.max_positions
        if limit is not None and positions > limit:
            raise ValueError(
                f"the model has {limit:,} positions, and the search has come to need {positions:,}; "
                "shorten the prompt or the answers"
            )
