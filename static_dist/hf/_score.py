"""Scores given IDs with an unported PyTorch model."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import torch
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._constraint import Constraint, check_constraint
from static_dist._search import (
    NoConstraint,
    Normalize,
    ScoreResult,
    Scoring,
    check_ids,
    check_scoring_options,
)
from static_dist.hf._columns import Others
from static_dist.hf._model import TorchModel
from static_dist.hf._prompts import Tokens, from_torch, read_decoder_prefix, read_prompts
from static_dist.hf._runner import Runner

# IDs that share a call attend to one another's keys under a mask, which costs the square of their tokens.
MOST_TOKENS_A_GROUP = 512


def score(
    model: torch.nn.Module,
    constraint: Constraint | None,
    input_ids: Tokens,
    attention_mask: Tokens | None = None,
    *,
    ids: ArrayLike | torch.Tensor,
    token_map: ArrayLike | None = None,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    length_penalty: float = 0,
    decoder_prefix: Sequence[int] | None = None,
) -> ScoreResult:
    """`static_dist.score` for a PyTorch model of transformers. Each prompt runs once, however many IDs it has.

    The result holds no PyTorch gradients. Arguments not listed are as in `hf.beam_search`.

    Args:
      constraint: as in `hf.beam_search`, or None to score any sequences of the model's own tokens.
      ids: int [batch, ids, length], padded as in `static_dist.score`.
    """
    torch_model = TorchModel(model)
    prompts = read_prompts(torch_model, input_ids, attention_mask)
    prefix = read_decoder_prefix(torch_model, decoder_prefix)
    packed = None if constraint is None else check_constraint(constraint)
    given = np.asarray(check_ids(from_torch(ids), len(prompts), packed))
    if packed is None:
        packed = NoConstraint(torch_model.config.vocab_size, given.shape[2])
    layout = TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size)
    normalize, length_penalty = check_scoring_options(packed, layout, normalize, length_penalty)
    others = Others.TOTAL if normalize == "vocab" else Others.NOTHING
    groups = _equal_groups(given)
    with torch_model.evaluating():
        runner = Runner(torch_model, prompts, prefix, packed, layout, others=others, beams=groups[0].shape[1])
        results = [
            _score_group(
                runner.fork() if len(groups) > 1 else runner,
                Scoring.of(packed, group, runner.layout, normalize, length_penalty),
            )
            for group in groups
        ]
    return _joined(results, given.shape[1])


def _equal_groups(ids: np.ndarray) -> list[np.ndarray]:
    """`ids` [B, N, L] in groups of one shape, the last filled up with padding."""
    _, count, width = ids.shape
    groups = -(-count // max(1, MOST_TOKENS_A_GROUP // width))
    padded = np.pad(ids, ((0, 0), (0, -count % groups), (0, 0)), constant_values=-1)
    return np.split(padded, groups, axis=1)


def _score_group(runner: Runner, scoring: Scoring) -> ScoreResult:
    tokens = np.asarray(scoring.ids.tokens)
    longest = int(np.asarray(scoring.ids.counted).sum(-1).max())
    tally = scoring.start(runner.first_logits[:, 0])
    parents = np.zeros(tokens.shape[:2], np.int64)
    if (
        longest <= 1 < scoring.constraint.length
    ):  # only to compile the step, so that longer IDs do not wait later
        unused = runner.first_logits[:, :, None]
        scoring.add(tally, np.broadcast_to(unused, (*parents.shape, *unused.shape[2:])), 1)
    position = 1
    while position < longest:
        count = min(longest - position, runner.most_tokens())
        logits = runner.step(parents, tokens[:, :, position - 1 : position - 1 + count])
        for ahead in range(count):  # one program serves every count
            tally = scoring.add(tally, logits[:, :, ahead : ahead + 1], position + ahead)
        parents = np.indices(parents.shape)[1]
        position += count
    return scoring.finish(tally, runner.calls)


def _joined(results: list[ScoreResult], count: int) -> ScoreResult:
    """The first `count` IDs of the groups' results."""
    if len(results) == 1:
        return results[0]

    def join(*parts: jax.Array) -> np.ndarray:
        return np.concatenate(parts, axis=1)[:, :count] if parts[0].ndim > 1 else np.stack(parts)

    joined = jax.tree.map(join, *results)
    saw_nan = joined.saw_nan.any(0)
    model_calls = joined.model_calls.sum(dtype=np.int32)
    return jax.device_put(dataclasses.replace(joined, saw_nan=saw_nan, model_calls=model_calls))
