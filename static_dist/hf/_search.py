"""Beam search and sampling with an unported PyTorch model."""

import typing
from collections.abc import Sequence

import jax
import numpy as np
import torch
from jax.typing import ArrayLike

from static_dist._base import TokenLayout
from static_dist._constraint import Constraint, PackedConstraint, check_constraint
from static_dist._search import (
    Normalize,
    SampleResult,
    SearchResult,
    Strategy,
    beam_strategies,
    check_widths,
    sampling_strategy,
)
from static_dist.hf._columns import Others
from static_dist.hf._loop import PythonSearch
from static_dist.hf._model import TorchModel
from static_dist.hf._prompts import Tokens, from_torch, read_decoder_prefix, read_prompts
from static_dist.hf._runner import Runner


def beam_search(
    model: torch.nn.Module,
    constraint: Constraint,
    input_ids: Tokens,
    attention_mask: Tokens | None = None,
    *,
    beam_size: int | Sequence[int],
    token_map: ArrayLike | None = None,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    length_penalty: float = 0,
    stop_early: bool = False,
    decoder_prefix: Sequence[int] | None = None,
    token_log_probs: bool = False,
    narrow_to: ArrayLike | None = None,
) -> SearchResult:
    """`static_dist.beam_search` for a PyTorch model of transformers. Each prompt runs once.

    The scores are the model's own log-probabilities: settings of `generate`, such as `min_length`, do not apply.

    Args:
      model: a causal or encoder-decoder model, on any device and in any type. Dropout is off during the search.
      constraint: from `sharding.place`, `static_dist.grammar`, `reason_first` or `intersect`, or your own.
      input_ids: the prompts' tokens [batch, width], or a list of lists of any lengths.
      attention_mask: [batch, width], with 0 for padding, which may be on either side.
      beam_size: one width, or one for each level.
      token_map: int [length, vocab_size]: each code's token in the model. See `make_token_map`.
      offsets: in place of `token_map`, where code 0 lies in the model's vocabulary, if the codes are in order.
      normalize: what log-probabilities are taken over: the model's whole "vocab", the "level"'s codes, or
        the "allowed" tokens.
      length_penalty: as in `static_dist.beam_search`.
      stop_early: as in `static_dist.beam_search`.
      decoder_prefix: tokens that are put before every answer and not scored: after a causal model's prompt, or
        after an encoder-decoder's start token. By default an encoder-decoder gets the `forced_bos_token_id` of
        its generation config, if it has one, as BART does; pass `[]` for none.
      token_log_probs: whether the result gives each token's log-probability too.
      narrow_to: as in `static_dist.beam_search`.
    """
    packed = check_constraint(constraint)
    strategies = beam_strategies(packed, beam_size, normalize, length_penalty, token_log_probs)
    torch_model = TorchModel(model)
    prompts = read_prompts(torch_model, input_ids, attention_mask)
    return _run(
        torch_model,
        packed,
        prompts,
        decoder_prefix=decoder_prefix,
        layout=TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size),
        strategies=strategies,
        others=Others.TOTAL if normalize == "vocab" else Others.NOTHING,
        stop_early=bool(stop_early),
        settings=check_widths(narrow_to, (len(prompts),)),
    )


def sample(
    model: torch.nn.Module,
    constraint: Constraint,
    input_ids: Tokens,
    attention_mask: Tokens | None = None,
    *,
    key: ArrayLike,
    num_samples: int = 1,
    temperature: ArrayLike | torch.Tensor = 1,
    top_k: int | None = None,
    top_p: ArrayLike | torch.Tensor | None = None,
    distinct: bool = False,
    resample: bool = False,
    token_map: ArrayLike | None = None,
    offsets: int | Sequence[int] = 0,
    normalize: Normalize = "vocab",
    decoder_prefix: Sequence[int] | None = None,
    token_log_probs: bool = False,
) -> SampleResult:
    """`static_dist.sample` for a PyTorch model of transformers. Arguments not listed are as in `hf.beam_search`.

    Args:
      key: a seed, a JAX key, or one key for each request. PyTorch's random state is not used.
      num_samples: for each request.
      temperature: divides the logits. 0 is greedy. One number, or one for each request.
      top_k: draws only from this many of the allowed tokens, and those that tie with the last.
      top_p: then only from the likeliest that together have this probability. It too may differ by request.
      distinct: draws without replacement, by stochastic beam search.
      resample: corrects the bias of masking, as in `static_dist.sample`.
    """
    packed = check_constraint(constraint)
    torch_model = TorchModel(model)
    prompts = read_prompts(torch_model, input_ids, attention_mask)
    strategy, settings = sampling_strategy(
        packed,
        len(prompts),
        key=key,
        num_samples=num_samples,
        temperature=from_torch(temperature),
        top_k=top_k,
        top_p=from_torch(top_p),
        distinct=distinct,
        resample=resample,
        normalize=normalize,
        token_log_probs=token_log_probs,
    )
    # At another temperature, `log_kept` needs a second total over the vocabulary, which the first cannot give.
    over_vocab = Others.EACH if strategy.has_temperature else Others.TOTAL
    result = _run(
        torch_model,
        packed,
        prompts,
        decoder_prefix=decoder_prefix,
        layout=TokenLayout.of(offsets, token_map, packed.length, packed.vocab_size),
        strategies=(strategy,) * packed.length,
        others=over_vocab if normalize == "vocab" else Others.NOTHING,
        settings=settings,
    )
    return typing.cast(SampleResult, result)


def _run(
    model: TorchModel,
    constraint: PackedConstraint,
    prompts: list[np.ndarray],
    *,
    decoder_prefix: Sequence[int] | None,
    layout: TokenLayout,
    strategies: tuple[Strategy, ...],
    others: Others,
    stop_early: bool = False,
    settings: jax.Array | None = None,
) -> SearchResult:
    prefix = read_decoder_prefix(model, decoder_prefix)
    constraint._check_batch(len(prompts))
    beams = max(strategy.width for strategy in strategies)
    with model.evaluating():
        runner = Runner(model, prompts, prefix, constraint, layout, others=others, beams=beams)
        return PythonSearch(runner, constraint, strategies, stop_early=stop_early, settings=settings).run()
