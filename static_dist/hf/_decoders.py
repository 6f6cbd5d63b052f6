"""Ways to run a model over the prompts once, and then over the beams' tokens, with its cache.

B is the batch, K the beams of a request, T the tokens that each beam gets in one call, and M the model's logits.
"""

import abc
import copy

import einops
import numpy as np
import torch
import transformers
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from static_dist.hf._model import TorchModel
from static_dist.hf._prompts import padded

# Beams that share a sequence each score all of its keys, which grows with the square of their number.
_MOST_SHARED_SCORES = 2**25
_ATTENTION_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Decoder(abc.ABC):
    """Holds one batch's cache."""

    _cache: transformers.Cache | None = None

    @abc.abstractmethod
    def start(self) -> torch.Tensor:
        """Runs the prompts, and returns the logits [B, 1, 1, M] of the first token."""

    @abc.abstractmethod
    def step(self, parents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """The logits [B, K, T, M] after each of `tokens` [B, K, T], which continue the beams `parents` [B, K]."""

    def takes_several_tokens(self) -> bool:
        """Whether T may be more than 1. It is known once the prompts have run."""
        return True

    def fork(self) -> "Decoder":
        """A decoder that goes on from here with a cache of its own, which is all that a step changes in place."""
        decoder = copy.copy(self)
        decoder._cache = copy.deepcopy(self._cache)
        return decoder


def choose_decoder(
    model: TorchModel, prompts: list[np.ndarray], prefix: np.ndarray, *, beams: int, length: int
) -> Decoder:
    """The fastest way that is exact for this model, for `beams` answers of up to `length` tokens."""
    if model.is_encoder_decoder:
        return EncoderDecoder(model, prompts, prefix)
    prompts = [np.concatenate([prompt, prefix]) for prompt in prompts]
    lengths = {len(prompt) for prompt in prompts}
    if max(lengths) + length >= model.rescaled_from:
        return GroupedByLength(model, prompts, Rescaled)
    if model.can_share_prompt(max(lengths) + length) and beams * beams * length <= _MOST_SHARED_SCORES:
        return SharedPrompt(model, prompts)
    if model.prompt_cache is not None and model.keeps_plain_keys:
        return RowPerBeamAfterCache(model, prompts)
    if len(lengths) > 1 and not model.takes_left_padding:
        return GroupedByLength(model, prompts, RowPerBeam)
    return RowPerBeam(model, prompts)


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(-1) - 1).clamp(min=0)


def _read_through_cache(
    model: TorchModel, prompts: list[np.ndarray]
) -> tuple[torch.Tensor, transformers.Cache]:
    """The logits [B, 1, M] after the prompts, and their cache, padded on the left."""

    def run(prompts: list[np.ndarray], cache: transformers.Cache, count: int) -> torch.Tensor:
        tokens, mask = padded(prompts, "left", model.device)
        places = _positions(mask)[:, -count:]
        return model(cache, 1, input_ids=tokens[:, -count:], attention_mask=mask, position_ids=places)[0]

    if model.prompt_cache is not None:
        return model.prompt_cache.read(prompts, run)
    cache = transformers.DynamicCache()  # with no config, no layer drops keys beyond a window
    return run(prompts, cache, max(map(len, prompts))), cache


def _parent_rows(parents: torch.Tensor, rows: int) -> torch.Tensor | None:
    """Each beam's parent among all the `rows` of the last call, or None if no beam has moved."""
    first_rows = torch.arange(0, rows, rows // len(parents), device=parents.device)
    chosen = (first_rows[:, None] + parents).flatten()
    return None if torch.equal(chosen, torch.arange(rows, device=parents.device)) else chosen


class SharedPrompt(Decoder):
    """A request is one sequence: its prompt, and then every token that any of its beams has taken.

    A mask shows each beam only the prompt and its own ancestors, so the cache is never copied or reordered.
    """

    def __init__(self, model: TorchModel, prompts: list[np.ndarray]):
        self._model = model
        self._prompts = prompts
        _, mask = padded(prompts, "left", model.device)
        self._visible = mask.bool()[:, None]  # [B, K, keys]
        self._next_position = mask.sum(-1)  # [B]

    def start(self) -> torch.Tensor:
        logits, self._cache = _read_through_cache(self._model, self._prompts)
        return logits[:, None]

    def step(self, parents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        batch, beams, count = tokens.shape
        new = torch.arange(beams * count, device=tokens.device)
        same_beam = new[:, None] // count == new // count
        among_new = (same_beam & (new[:, None] >= new)).expand(batch, -1, -1)
        inherited = self._visible.take_along_dim(parents[..., None], 1).repeat_interleave(count, 1)
        visible = torch.cat([inherited, among_new], -1)
        dtype = self._model.inner.dtype
        bias = torch.full_like(visible, torch.finfo(dtype).min, dtype=dtype).masked_fill_(visible, 0)
        logits, _ = self._model(
            self._cache,
            beams * count,
            input_ids=tokens.flatten(1),
            attention_mask=bias[:, None],
            position_ids=self._next_position[:, None] + new % count,
        )
        self._visible = visible[:, count - 1 :: count]
        self._next_position = self._next_position + count
        return einops.rearrange(logits, "b (k t) m -> b k t m", k=beams)


class RowPerBeam(Decoder):
    """Any causal model: each beam has a row of the batch, and the cache is copied to follow the beams."""

    def __init__(self, model: TorchModel, prompts: list[np.ndarray]):
        self._model = model
        self._tokens, self._mask = padded(prompts, "left", model.device)
        self._is_padded = not self._mask.all()

    def start(self) -> torch.Tensor:
        return self._run(1)[:, None]

    def step(self, parents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        rows = _parent_rows(parents, len(self._tokens))
        if rows is not None:
            self._reorder(rows)
        new = tokens.flatten(0, 1)
        self._tokens = torch.cat([self._tokens, new], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(new)], 1)
        return einops.rearrange(self._run(new.shape[1]), "(b k) t m -> b k t m", b=len(tokens))

    def takes_several_tokens(self) -> bool:
        """Recurrent layers, such as Mamba's, carry their state forward only by single tokens."""
        if self._cache is None:
            return True
        layers = getattr(getattr(self._cache, "self_attention_cache", self._cache), "layers", None)
        return bool(layers) and all(type(layer) in _ATTENTION_LAYERS for layer in layers or ())

    def _reorder(self, rows: torch.Tensor) -> None:
        self._tokens = self._tokens[rows]
        self._mask = self._mask[rows]
        if self._cache is not None:
            self._cache.reorder_cache(rows)

    def _run(self, count: int) -> torch.Tensor:
        """A model that keeps no cache gets all of its tokens again."""
        unseen = slice(None) if self._cache is None else slice(-count, None)
        logits, self._cache = self._model(self._cache, count, **self._inputs(unseen))
        return logits

    def _inputs(self, unseen: slice) -> dict[str, object]:
        inputs: dict[str, object] = {"input_ids": self._tokens[:, unseen]}
        if self._is_padded:  # otherwise the model's own defaults are right, whatever its conventions
            inputs["attention_mask"] = self._mask
            inputs["position_ids"] = _positions(self._mask)[:, unseen]
        return inputs


class RowPerBeamAfterCache(RowPerBeam):
    """Its prompts come from the model's cache of them."""

    def __init__(self, model: TorchModel, prompts: list[np.ndarray]):
        super().__init__(model, prompts)
        self._prompts = prompts

    def start(self) -> torch.Tensor:
        logits, whole = _read_through_cache(self._model, self._prompts)
        self._cache = transformers.DynamicCache(config=self._model.config)  # which keeps only a window's keys
        for number, layer in enumerate(whole.layers):
            self._cache.update(layer.keys, layer.values, number)
        return logits[:, None]


class Rescaled(RowPerBeam):
    """For RoPE that is scaled to the longest text of a call. Each call has one length, and one new token."""

    def takes_several_tokens(self) -> bool:
        return False

    def _run(self, count: int) -> torch.Tensor:
        self._model.forget_rope_scaling()
        if self._tokens.shape[1] - 1 in self._model.rope_switches("longrope"):
            self._cache = None  # its keys were turned at the rates for short texts
        return super()._run(count)


class EncoderDecoder(RowPerBeam):
    """The encoder runs once. Beams stay within their request, so only the decoder's own keys follow them."""

    def __init__(self, model: TorchModel, prompts: list[np.ndarray], prefix: np.ndarray):
        super().__init__(model, [prefix] * len(prompts))
        self._prompts = prompts
        _, self._prompt_mask = padded(prompts, "right", model.device)

    def start(self) -> torch.Tensor:
        def encode(prompts: list[np.ndarray]) -> transformers.utils.ModelOutput:
            tokens, mask = padded(prompts, "right", self._model.device)
            return self._model.inner.get_encoder()(input_ids=tokens, attention_mask=mask, return_dict=True)

        cache = self._model.prompt_cache
        if cache is None or not self._model.has_plain_encoder:
            self._encoded = encode(self._prompts)
        else:
            states = cache.encode(self._prompts, lambda prompts: encode(prompts).last_hidden_state)
            self._encoded = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=states)
        return super().start()

    def _reorder(self, rows: torch.Tensor) -> None:
        if len(rows) == len(self._tokens) and isinstance(self._cache, transformers.EncoderDecoderCache):
            self._tokens = self._tokens[rows]
            self._cache.self_attention_cache.reorder_cache(rows)
            return
        super()._reorder(rows)
        states = self._encoded.last_hidden_state
        self._encoded = type(self._encoded)(last_hidden_state=states[rows.to(states.device)])
        self._prompt_mask = self._prompt_mask[rows]

    def _inputs(self, unseen: slice) -> dict[str, object]:
        return {
            "encoder_outputs": self._encoded,
            "attention_mask": self._prompt_mask,
            "decoder_input_ids": self._tokens[:, unseen],
        }


class GroupedByLength(Decoder):
    """For causal models that padding or a longer prompt may disturb: each length runs as a batch of its own."""

    def __init__(self, model: TorchModel, prompts: list[np.ndarray], kind: type[RowPerBeam]):
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._groups = [torch.where(lengths == length)[0] for length in lengths.unique()]
        self._decoders: list[Decoder] = [
            kind(model, [prompts[row] for row in group]) for group in self._groups
        ]
        self._original_order = torch.cat(self._groups).argsort()

    def start(self) -> torch.Tensor:
        return torch.cat([decoder.start() for decoder in self._decoders])[self._original_order]

    def step(self, parents: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        pairs = zip(self._decoders, self._groups, strict=True)
        logits = [decoder.step(parents[group], tokens[group]) for decoder, group in pairs]
        return torch.cat(logits)[self._original_order]

    def takes_several_tokens(self) -> bool:
        return self._decoders[0].takes_several_tokens()

    def fork(self) -> "Decoder":
        grouped = copy.copy(self)
        grouped._decoders = [decoder.fork() for decoder in self._decoders]
        return grouped
