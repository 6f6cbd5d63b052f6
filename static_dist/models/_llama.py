"""Llama, and the models that differ from it in details: Mistral, Qwen2 and Qwen3."""

import dataclasses
from typing import ClassVar

import einops
import jax
import jax.numpy as jnp
import numpy as np

from static_dist._constraint import Position
from static_dist.models._attention import (
    Cache,
    Context,
    Memory,
    attend_in_blocks,
    attend_with_cache,
    bias_for,
)
from static_dist.models._config import MAX_LAYERS, Config
from static_dist.models._layers import ACTIVATIONS, Layer, Params, embed, over_layers, rms_norm
from static_dist.models._rope import Rope, read_rope, rotate
from static_dist.models._weights import Joined, Weight, WeightFiles

# What transformers assumes where config.json has no such key.
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
MODEL_TYPES = tuple(_DEFAULTS)
_NO_WINDOW = 2**31 - 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    """A model's settings, and the passes over its weights."""

    ignored_weights: ClassVar = ("rotary_emb.inv_freq", "lm_head.weight", "model.embed_tokens.weight")

    vocab_size: int
    width: int
    inner_width: int
    heads: int
    groups: int
    head_size: int
    windows: tuple[int, ...]  # for each layer, how many tokens a token sees, counting itself
    rope: Rope
    epsilon: float
    activation: str
    biased: tuple[str, ...]  # the projections that have a bias
    head_norms: bool
    tied: bool

    @classmethod
    def from_config(cls, config: Config) -> "Llama":
        kind = config.get("model_type")
        config = Config(config.path, _DEFAULTS[kind] | config.values)
        width = config.integer("hidden_size")
        heads = config.integer("num_attention_heads")
        groups = config.integer("num_key_value_heads", heads)
        if heads % groups:
            raise ValueError(f"num_key_value_heads in {config.path} must divide num_attention_heads={heads}")
        head_size = config.integer("head_dim", width // heads)
        biased: tuple[str, ...] = ("query", "key", "value") if kind == "qwen2" else ()
        if kind in ("llama", "qwen3") and config.get("attention_bias"):
            biased += ("query", "key", "value", "output")
        if kind == "llama" and config.get("mlp_bias"):
            biased += ("gate", "up", "down")
        return cls(
            vocab_size=config.integer("vocab_size"),
            width=width,
            inner_width=config.integer("intermediate_size"),
            heads=heads,
            groups=groups,
            head_size=head_size,
            windows=_read_windows(config),
            rope=read_rope(config, head_size, max_positions=config.integer("max_position_embeddings")),
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
            biased=biased,
            head_norms=kind == "qwen3",
            tied=bool(config.get("tie_word_embeddings")),
        )

    def weights(self, files: WeightFiles) -> Params:
        """The tree of `params`, with a `Weight` for each array."""

        def in_layers(name: str, *shape: int, split: int | None = None) -> Weight:
            return Weight("model.layers.{}." + name, shape, split=split, layers=len(self.windows))

        queries = self.heads * self.head_size
        keys = self.groups * self.head_size
        matrices = {
            "query": in_layers("self_attn.q_proj.weight", queries, self.width),
            "key": in_layers("self_attn.k_proj.weight", keys, self.width),
            "value": in_layers("self_attn.v_proj.weight", keys, self.width),
            "output": in_layers("self_attn.o_proj.weight", self.width, queries, split=1),
            "gate": in_layers("mlp.gate_proj.weight", self.inner_width, self.width),
            "up": in_layers("mlp.up_proj.weight", self.inner_width, self.width),
            "down": in_layers("mlp.down_proj.weight", self.width, self.inner_width, split=1),
        }
        layers = {
            "attention_norm": in_layers("input_layernorm.weight", self.width),
            "attention": Joined((matrices["query"], matrices["key"], matrices["value"])),
            "output": matrices["output"],
            "mlp_norm": in_layers("post_attention_layernorm.weight", self.width),
            "mlp": Joined((matrices["gate"], matrices["up"])),
            "down": matrices["down"],
        }
        for name in self.biased:
            matrix = matrices[name]
            stored = matrix.name.removesuffix("weight") + "bias"
            layers[f"{name}_bias"] = Weight(stored, matrix.shape[:1], layers=matrix.layers)
        if self.head_norms:
            layers["query_norm"] = in_layers("self_attn.q_norm.weight", self.head_size)
            layers["key_norm"] = in_layers("self_attn.k_norm.weight", self.head_size)

        embedding = "model.embed_tokens.weight"
        if self.tied:
            embedding = files.first(embedding, "lm_head.weight")
        tables = {"embedding": embedding}
        if not self.tied or files.differs("lm_head.weight", embedding):
            tables["unembedding"] = "lm_head.weight"
        shape = (self.vocab_size, self.width)
        return {
            **{key: Weight(name, shape, split=0, pad=True) for key, name in tables.items()},
            "layers": layers,
            "final_norm": Weight("model.norm.weight", (self.width,)),
        }

    def prefill(self, params: Params, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Context]:
        """The input of the output layer at each prompt's last token, [B, 1, 1, E], and the prompts' keys."""
        places = jnp.arange(prompts.shape[1], dtype=jnp.int32)
        turns = self.rope.turns(places[None])

        def body(layer: Layer, x: jax.Array) -> tuple[jax.Array, Memory]:
            def bias_at(query_places: jax.Array) -> jax.Array:
                return bias_for(self._sees(layer, query_places[None, :, None] - places[None, None]))

            queries, keys, values = self._project(layer, x, turns)
            memory = Memory.of(keys, values, params["embedding"].dtype)
            return self._mix(layer, x, attend_in_blocks(queries, memory, bias_at)), memory

        x = embed(params["embedding"], prompts[:, None])
        x, prefix = over_layers(body, params["layers"], len(self.windows), x)
        last = jnp.take_along_axis(x, lengths[:, None, None, None] - 1, axis=2, mode="clip")
        return rms_norm(last, params["final_norm"], self.epsilon), Context(prefix, lengths)

    def extend(
        self, params: Params, context: Context, cache: Cache, tokens: jax.Array, step: Position
    ) -> tuple[jax.Array, Cache]:
        """The input of the output layer after each of `tokens` [B, K, T], the output's from number `step` on."""
        steps = step + jnp.arange(tokens.shape[2], dtype=jnp.int32)
        places = context.lengths[:, None] + steps[None]
        turns = self.rope.turns(places)
        prompt_places = jnp.arange(context.prefix.keys.shape[3], dtype=jnp.int32)[None, None]
        in_prompt = prompt_places < context.lengths[:, None, None]
        cached_steps = jnp.arange(cache.ancestors.shape[2], dtype=jnp.int32)[None, None]

        def body(layer: Layer, carry: tuple[jax.Array, Cache]) -> tuple[tuple[jax.Array, Cache], None]:
            x, cache = carry
            queries, keys, values = self._project(layer, x, turns)
            cache = cache.write(layer, step, keys, values)
            attended = attend_with_cache(
                queries,
                layer,
                prefix=context.prefix,
                prefix_bias=bias_for(in_prompt & self._sees(layer, places[..., None] - prompt_places)),
                cache=cache,
                cache_bias=bias_for(self._sees(layer, steps[None, :, None] - cached_steps)),
            )
            return (self._mix(layer, x, attended), cache), None

        carry = (embed(params["embedding"], tokens), cache)
        (x, cache), _ = over_layers(body, params["layers"], len(self.windows), carry)
        return rms_norm(x, params["final_norm"], self.epsilon), cache

    def _sees(self, layer: Layer, distance: jax.Array) -> jax.Array:
        """Whether a token attends to the one that lies `distance` before it."""
        return (distance >= 0) & (distance < layer.pick(jnp.asarray(np.array(self.windows, np.int32))))

    def _project(
        self, layer: Layer, x: jax.Array, turns: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Scaled queries [B, K, T, G, H, D], and keys and values [B, K, T, G, D]."""
        x = layer.norm("attention_norm", x, self.epsilon)
        shared = self.groups * self.head_size
        queries, keys, values = (
            einops.rearrange(part, "... (heads d) -> ... heads d", d=self.head_size)
            for part in layer.joined(
                "attention", x, query=self.heads * self.head_size, key=shared, value=shared
            )
        )
        if self.head_norms:
            queries = layer.norm("query_norm", queries, self.epsilon)
            keys = layer.norm("key_norm", keys, self.epsilon)
        queries = rotate(queries, turns) * self.head_size**-0.5
        return (
            einops.rearrange(queries, "... (g h) d -> ... g h d", g=self.groups),
            rotate(keys, turns),
            values,
        )

    def _mix(self, layer: Layer, x: jax.Array, attended: jax.Array) -> jax.Array:
        """The rest of a layer, after its attention."""
        x += layer.linear("output", attended)
        normed = layer.norm("mlp_norm", x, self.epsilon)
        gate, up = layer.joined("mlp", normed, gate=self.inner_width, up=self.inner_width)
        return x + layer.linear("down", ACTIVATIONS[self.activation](gate) * up)


def _read_windows(config: Config) -> tuple[int, ...]:
    kind = config.get("model_type")
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    may_slide = kind == "mistral" or (kind != "llama" and config.get("use_sliding_window"))
    window = config.integer("sliding_window", _NO_WINDOW) if may_slide else _NO_WINDOW
    by_type = {"full_attention": _NO_WINDOW, "sliding_attention": window}
    types = config.get("layer_types")
    if types is None:
        first_sliding = 0 if kind in ("llama", "mistral") else config.integer("max_window_layers", least=0)
        return tuple(window if layer >= first_sliding else _NO_WINDOW for layer in range(count))
    if not isinstance(types, list) or len(types) != count or any(str(name) not in by_type for name in types):
        raise config.unsupported("layer_types", f"each of the {count} layers is {' or '.join(by_type)}")
    return tuple(by_type[name] for name in types)
