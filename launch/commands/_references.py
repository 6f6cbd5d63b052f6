"""What `check` compares with: a beam search and a Llama in NumPy's float64, which use nothing of the library."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np

Found = dict[tuple[int, ...], float]  # each ID's score
LogProbabilities = Callable[
    [np.ndarray], np.ndarray
]  # of the codes [beams, V], after prefixes [beams, level]


def beam_search(
    ids: np.ndarray, model: LogProbabilities, width: int, boosts: np.ndarray | None = None
) -> tuple[Found, float]:
    """The results, and the least margin by which a beam was kept, not counting exact ties.

    `ids` [items, length] are sorted, so the items below a beam are a range. `boosts` has a number for each.
    """
    boosts = np.zeros(len(ids)) if boosts is None else boosts
    starts = np.array([0])
    stops = np.array([len(ids)])
    scores = np.zeros(1)
    margin = np.inf
    for level in range(ids.shape[1]):
        children = []
        for start, stop, score, gains in zip(starts, stops, scores, model(ids[starts, :level]), strict=True):
            codes, firsts, counts = np.unique(ids[start:stop, level], return_index=True, return_counts=True)
            reach = np.maximum.reduceat(boosts[start:stop], firsts)
            children.append((start + firsts, start + firsts + counts, score + gains[codes], reach))
        starts, stops, scores, reach = map(np.concatenate, zip(*children, strict=True))
        ranked = scores + reach
        order = np.lexsort((starts, -ranked))
        if len(order) > width:
            margin = min(margin, ranked[order[width - 1]] - ranked[order[width]] or np.inf)
        starts, stops, scores, ranked = (array[order[:width]] for array in (starts, stops, scores, ranked))
    return dict(zip(map(tuple, ids[starts].tolist()), ranked.tolist(), strict=True)), margin


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@dataclasses.dataclass(frozen=True)
class RandomLlama:
    """A model with seeded weights. The default sizes are those of SmolLM2-135M."""

    vocab_size: int = 49_152
    layers: int = 30
    width: int = 576
    inner_width: int = 1536
    heads: int = 9
    groups: int = 3

    def write(self, folder: Path) -> dict[str, np.ndarray]:
        """Saves it as transformers would, without a tokenizer, and returns its weights."""
        from safetensors.numpy import save_file

        shared = self.width // self.heads * self.groups
        in_layer = {
            "input_layernorm": (self.width,),
            "self_attn.q_proj": (self.width, self.width),
            "self_attn.k_proj": (shared, self.width),
            "self_attn.v_proj": (shared, self.width),
            "self_attn.o_proj": (self.width, self.width),
            "post_attention_layernorm": (self.width,),
            "mlp.gate_proj": (self.inner_width, self.width),
            "mlp.up_proj": (self.inner_width, self.width),
            "mlp.down_proj": (self.width, self.inner_width),
        }
        shapes = {"embed_tokens": (self.vocab_size, self.width), "norm": (self.width,)}
        shapes |= {
            f"layers.{n}.{name}": shape for n in range(self.layers) for name, shape in in_layer.items()
        }
        rng = np.random.default_rng(0)
        weights = {}
        for name, shape in shapes.items():
            noise = rng.standard_normal(shape, np.float32)
            weights[name] = 1 + noise / 10 if len(shape) == 1 else noise * shape[1] ** -0.5
        folder.mkdir(parents=True, exist_ok=True)
        stored = {f"model.{name}.weight": weight for name, weight in weights.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        config = {
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner_width,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.groups,
            "tie_word_embeddings": True,
        }
        (folder / "config.json").write_text(json.dumps(config))
        return weights

    def logits(self, weights: dict[str, np.ndarray], prompt: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """[beams, vocab_size], after `prompt` and each of `outputs` [beams, count], which lie side by side."""
        beams, count = outputs.shape
        places = np.concatenate([np.arange(len(prompt)), np.tile(len(prompt) + np.arange(count), beams)])
        owners = np.concatenate([np.full(len(prompt), -1), np.repeat(np.arange(beams), count)])
        visible = (places[:, None] >= places) & ((owners[:, None] == owners) | (owners == -1))
        half = self.width // self.heads // 2
        turns = np.exp(1j * np.outer(places, 10_000.0 ** -(np.arange(half) / half)))

        def linear(x: np.ndarray, name: str) -> np.ndarray:
            return x @ weights[name].astype(np.float64).T

        def norm(x: np.ndarray, name: str) -> np.ndarray:
            return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[name]

        def by_head(x: np.ndarray, name: str) -> np.ndarray:
            heads = linear(x, name).reshape(len(x), -1, 2 * half).swapaxes(0, 1)
            return heads.repeat(self.heads // len(heads), 0)

        x = weights["embed_tokens"][np.concatenate([prompt, outputs.ravel()])].astype(np.float64)
        for layer in (f"layers.{n}." for n in range(self.layers)):
            normed = norm(x, layer + "input_layernorm")
            queries, keys, values = (by_head(normed, f"{layer}self_attn.{part}_proj") for part in "qkv")
            queries, keys = ((v[..., :half] + 1j * v[..., half:]) * turns for v in (queries, keys))
            affinity = (queries @ keys.conj().mT).real / np.sqrt(2 * half)
            attended = np.exp(log_softmax(np.where(visible, affinity, -np.inf))) @ values
            x += linear(attended.swapaxes(0, 1).reshape(x.shape), layer + "self_attn.o_proj")
            normed = norm(x, layer + "post_attention_layernorm")
            gate, up = (linear(normed, f"{layer}mlp.{part}_proj") for part in ("gate", "up"))
            x += linear(gate / (1 + np.exp(-gate)) * up, layer + "mlp.down_proj")
        return linear(norm(x[places == places.max()], "norm"), "embed_tokens")
