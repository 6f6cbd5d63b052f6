"""Constrained samples for TRL's `GRPOTrainer`, as its `rollout_func`."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jax.typing import ArrayLike

from static_dist._base import TokenLayout, optional
from static_dist._constraint import Constraint
from static_dist._search import SampleResult
from static_dist.hf._search import sample


def make_rollout(
    constraint: Constraint | Callable[[list[Any]], Constraint],
    *,
    token_map: ArrayLike | None = None,
    offsets: int | Sequence[int] = 0,
    decoder_prefix: Sequence[int] = (),
) -> Callable[[list[Any], Any], dict[str, Any]]:
    """A `rollout_func` for TRL's `GRPOTrainer`, whose completions the constraint allows. It needs the `trl` extra.

    It samples at the trainer's `temperature`, `top_k` and `top_p`. Its `logprobs` are the model's own at that
    temperature, over the whole vocabulary, as the trainer computes them. For an index or a list, reward functions
    also get `drawn_items`: what the constraint's `items` gives for each completion.

    Args:
      constraint: as in `hf.sample`. Or a function that takes a list of prompts, and gives the constraint with a
        request's rules for each.
      token_map: as in `hf.sample`.
      offsets: as in `hf.sample`.
      decoder_prefix: tokens that are put after every prompt, and so are not trained on.
    """

    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        _check_settings(trainer)
        # Whatever its docstring says, the trainer has repeated each prompt, and takes one completion for each entry.
        # A group may be split among processes.
        repeats = math.gcd(*(len(list(group)) for _, group in itertools.groupby(prompts)))
        requests = prompts[::repeats]
        allowed = constraint(requests) if callable(constraint) else constraint
        prompt_ids = [[*_tokens_of(prompt, trainer), *map(int, decoder_prefix)] for prompt in requests]
        drawn = _draw(trainer, allowed, prompt_ids, num_samples=repeats, token_map=token_map, offsets=offsets)
        table = TokenLayout.of(offsets, token_map, allowed.length, allowed.vocab_size).host_table(
            allowed.vocab_size
        )
        output = _completions(drawn, table, trainer.processing_class.eos_token_id)
        output["prompt_ids"] = [tokens for tokens in prompt_ids for _ in range(repeats)]
        if items := getattr(allowed, "items", None):
            output["drawn_items"] = list(itertools.chain.from_iterable(items(drawn.tokens)))
        return output

    return rollout


def _check_settings(trainer: Any) -> None:
    settings = trainer.args
    refused = {
        "min_p": settings.min_p,
        "repetition_penalty": settings.repetition_penalty != 1,
        "generation_kwargs": settings.generation_kwargs,
        "mask_truncated_completions": settings.mask_truncated_completions,  # would drop IDs that have no end token
        "use_vllm": settings.use_vllm,
        "tools": trainer.tools,
        "fsdp": trainer.is_fsdp_enabled,
        "a processing_class that is no tokenizer": hasattr(trainer.processing_class, "tokenizer"),
    }
    for name in filter(refused.get, refused):
        raise ValueError(f"constrained rollouts cannot be combined with {name}")


def _tokens_of(prompt: str | list[dict[str, Any]], trainer: Any) -> list[int]:
    """As the trainer's own generation reads a prompt."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        has_start = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
        return tokenizer(prompt, add_special_tokens=not has_start)["input_ids"]
    return tokenizer.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=False,
        **trainer.chat_template_kwargs,
    )


def _draw(trainer: Any, constraint: Constraint, prompt_ids: list[list[int]], **options: Any) -> SampleResult:
    """The seed comes from PyTorch's random state, which the trainer seeds, saves and restores."""

    def tempered(_module: object, _inputs: object, output: Any) -> None:
        """In the model, since the log-probabilities of `sample` would leave its own temperature out."""
        output.logits = output.logits.float() / trainer.temperature

    key = int(torch.randint(2**30, ())) + trainer.accelerator.process_index
    unwrapped = optional("trl.models.utils", "trl").unwrap_model_for_generation(
        trainer.model_wrapped,
        trainer.accelerator,
        gather_deepspeed3_params=trainer.args.ds3_gather_for_generation,
        gradient_checkpointing_kwargs=trainer.args.gradient_checkpointing_kwargs,
    )
    with unwrapped as model, model.register_forward_hook(tempered):
        drawn = sample(
            model,
            constraint,
            prompt_ids,
            [[1] * len(tokens) for tokens in prompt_ids],
            key=key,
            top_k=trainer.top_k or None,
            top_p=trainer.top_p,
            token_log_probs=True,
            **options,
        )
    if np.any(drawn.saw_nan):
        raise ValueError("the model gave NaN, so nothing can be drawn from it")
    return drawn


def _completions(drawn: SampleResult, table: np.ndarray, placeholder: int) -> dict[str, list[Any]]:
    """`table` gives each code's token. The trainer needs a completion even where nothing is allowed."""
    output: dict[str, list[Any]] = {"completion_ids": [], "logprobs": [], "env_mask": []}
    fields = [
        np.asarray(field) for field in (drawn.tokens, drawn.token_log_probs, drawn.lengths, drawn.valid)
    ]
    for codes, log_probs, length, valid in zip(*map(np.concatenate, fields), strict=True):
        length += bool(log_probs[length : length + 1].any())  # the end token, unless it only pads
        tokens = table[np.arange(length) % len(table), codes[:length]]
        output["completion_ids"].append(tokens.tolist() if valid else [placeholder])
        output["logprobs"].append(log_probs[:length].tolist() if valid else [0.0])
        output["env_mask"].append([1] * length if valid else [0])  # the tokens that the loss counts
    return output
