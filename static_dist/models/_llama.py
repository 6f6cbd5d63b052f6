"""Llama, and the models that differ from it in details: Mistral, Qwen 2 and 3, and Gemma 2 and 3."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import einops
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from static_dist._constraint import Position
from static_dist.models._attention import (
    Cache,
    Context,
    KeyShape,
    Memory,
    attend_in_blocks,
    attend_to_prefix,
    attend_with_cache,
    bias_for,
)
from static_dist.models._config import MAX_LAYERS, Config
from static_dist.models._layers import ACTIVATIONS, Layer, Params, embed, over_layers, rms_norm
from static_dist.models._pool import PagedMemory, Pieces, Pool
from static_dist.models._rope import Rope, read_rope, rotate
from static_dist.models._weights import Joined, Weight, WeightFiles

# What transformers assumes where config.json has no such key.
_QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "gemma2": {
        **_GEMMA,
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50,
        "final_logit_softcapping": 30,
    },
    "gemma3_text": {**_GEMMA, "vocab_size": 262_208, "max_position_embeddings": 131_072},
}
MODEL_TYPES = tuple(_DEFAULTS)
_LAYER_TYPES = ("full_attention", "sliding_attention")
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
    ropes: tuple[Rope, ...]  # for each layer
    epsilon: float
    activation: str
    biased: tuple[str, ...]  # the projections that have a bias
    head_norms: bool
    tied: bool
    query_scale: float
    attention_cap: float | None
    logit_cap: float | None
    # Gemma scales its embeddings, stores its norms' scales less 1, and also norms what each half of a layer adds.
    is_gemma: bool

    @classmethod
    def from_config(cls, config: Config) -> "Llama":
        kind = config.get("model_type")
        config = Config(config.path, _DEFAULTS[kind] | config.values)
        is_gemma = kind.startswith("gemma")
        if config.get("use_bidirectional_attention"):
            raise config.unsupported("use_bidirectional_attention")
        width = config.integer("hidden_size")
        heads = config.integer("num_attention_heads")
        groups = config.integer("num_key_value_heads", heads)
        if heads % groups:
            raise ValueError(f"num_key_value_heads in {config.path} must divide num_attention_heads={heads}")
        head_size = config.integer("head_dim", width // heads)
        biased: tuple[str, ...] = ("query", "key", "value") if kind == "qwen2" else ()
        if kind not in ("mistral", "qwen2") and config.get("attention_bias"):
            biased += ("query", "key", "value", "output")
        if kind == "llama" and config.get("mlp_bias"):
            biased += ("gate", "up", "down")
        slides = _read_sliding_layers(config)
        may_slide = kind != "llama" and (not kind.startswith("qwen") or config.get("use_sliding_window"))
        window = config.integer("sliding_window", _NO_WINDOW) if may_slide else _NO_WINDOW
        positions = config.integer("max_position_embeddings")
        ropes = [
            read_rope(_rope_config(config, sliding), head_size, max_positions=positions)
            for sliding in (False, True)
        ]

        def cap(key: str, applies: bool) -> float | None:
            return config.number(key) if applies and config.get(key) is not None else None

        return cls(
            vocab_size=config.integer("vocab_size"),
            width=width,
            inner_width=config.integer("intermediate_size"),
            heads=heads,
            groups=groups,
            head_size=head_size,
            windows=tuple(window if sliding else _NO_WINDOW for sliding in slides),
            ropes=tuple(ropes[sliding] for sliding in slides),
            epsilon=config.number("rms_norm_eps", 1e-6),
            activation=config.choice("hidden_activation" if is_gemma else "hidden_act", ACTIVATIONS, "silu"),
            biased=biased,
            head_norms=kind in ("qwen3", "gemma3_text"),
            tied=bool(config.get("tie_word_embeddings")),
            query_scale=(config.number("query_pre_attn_scalar") if is_gemma else head_size) ** -0.5,
            attention_cap=cap("attn_logit_softcapping", kind == "gemma2"),
            logit_cap=cap("final_logit_softcapping", is_gemma),
            is_gemma=is_gemma,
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
        if self.is_gemma:
            layers["output_norm"] = layers["mlp_norm"]
            layers["mlp_norm"] = in_layers("pre_feedforward_layernorm.weight", self.width)
            layers["down_norm"] = in_layers("post_feedforward_layernorm.weight", self.width)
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
        turns = self._turns(places[None])

        def body(layer: Layer, x: jax.Array) -> tuple[jax.Array, Memory]:
            def bias_at(query_places: jax.Array) -> jax.Array:
                return bias_for(self._sees(layer, query_places[None, :, None] - places[None, None]))

            queries, keys, values = self._project(layer, x, turns(layer))
            memory = Memory.of(keys, values, params["embedding"].dtype)
            return self._mix(layer, x, attend_in_blocks(queries, memory, bias_at, self.attention_cap)), memory

        x = self._embed(params, prompts[:, None])
        x, prefix = over_layers(body, params["layers"], len(self.windows), x)
        last = jnp.take_along_axis(x, lengths[:, None, None, None] - 1, axis=2, mode="clip")
        return self._norm(last, params["final_norm"]), Context(prefix, lengths)

    def key_shape(self, dtype: jnp.dtype) -> KeyShape:
        return KeyShape(len(self.windows), self.groups, self.head_size, dtype)

    def read_pieces(self, params: Params, memory: PagedMemory, pieces: Pieces) -> Pool:
        """Fills a page for each row. A row may attend to another's, since a layer writes all before it reads any."""
        places = pieces.starts[:, None] + jnp.arange(pieces.tokens.shape[1], dtype=jnp.int32)[None]
        turns = self._turns(places)

        def body(layer: Layer, carry: tuple[jax.Array, Pool]) -> tuple[tuple[jax.Array, Pool], None]:
            def bias_at(key_places: jax.Array) -> jax.Array:
                return bias_for(self._sees(layer, places[..., None] - key_places[None, None]))

            x, pool = carry
            queries, keys, values = self._project(layer, x, turns(layer))
            pool = pool.write(layer, pieces.pages, Memory.of(keys, values, pool.dtype))
            prefix = dataclasses.replace(memory, pool=pool)
            attended = attend_to_prefix(queries, layer, prefix, bias_at, self.attention_cap)
            return (self._mix(layer, x, attended), pool), None

        carry = (self._embed(params, pieces.tokens[:, None]), memory.pool)
        (x, pool), _ = over_layers(body, params["layers"], len(self.windows), carry)
        last = jnp.take_along_axis(x[:, 0], pieces.counts[:, None, None] - 1, axis=1, mode="clip")
        return pool.with_hidden(pieces.pages, self._norm(last, params["final_norm"]))

    def after_pages(
        self, params: Params, memory: PagedMemory, lengths: jax.Array
    ) -> tuple[jax.Array, Context]:
        """As `prefill`, for prompts that have been read."""
        return memory.last_hidden(lengths)[:, None], Context(memory, lengths)

    def extend(
        self, params: Params, context: Context, cache: Cache, tokens: jax.Array, step: Position
    ) -> tuple[jax.Array, Cache]:
        """The input of the output layer after each of `tokens` [B, K, T], the output's from number `step` on."""
        steps = step + jnp.arange(tokens.shape[2], dtype=jnp.int32)
        places = context.lengths[:, None] + steps[None]
        turns = self._turns(places)
        cached_steps = jnp.arange(cache.ancestors.shape[2], dtype=jnp.int32)[None, None]

        def body(layer: Layer, carry: tuple[jax.Array, Cache]) -> tuple[tuple[jax.Array, Cache], None]:
            def prompt_bias_at(key_places: jax.Array) -> jax.Array:
                in_prompt = key_places[None, None] < context.lengths[:, None, None]
                return bias_for(in_prompt & self._sees(layer, places[..., None] - key_places[None, None]))

            x, cache = carry
            queries, keys, values = self._project(layer, x, turns(layer))
            cache = cache.write(layer, step, keys, values)
            attended = attend_with_cache(
                queries,
                layer,
                prefix=context.prefix,
                prefix_bias_at=prompt_bias_at,
                cache=cache,
                cache_bias=bias_for(self._sees(layer, steps[None, :, None] - cached_steps)),
                written=step + tokens.shape[2],
                cap=self.attention_cap,
            )
            return (self._mix(layer, x, attended), cache), None

        carry = (self._embed(params, tokens), cache)
        (x, cache), _ = over_layers(body, params["layers"], len(self.windows), carry)
        return self._norm(x, params["final_norm"]), cache

    def _embed(self, params: Params, tokens: jax.Array) -> jax.Array:
        x = embed(params["embedding"], tokens)
        return x * self.width**0.5 if self.is_gemma else x

    def _norm(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        return rms_norm(x, scale.astype(jnp.float32) + 1 if self.is_gemma else scale, self.epsilon)

    def _layer_norm(self, layer: Layer, name: str, x: jax.Array) -> jax.Array:
        return self._norm(x, layer.pick(layer.weights[name]))

    def _added(self, layer: Layer, name: str, x: jax.Array) -> jax.Array:
        """What half of a layer adds to its input, from that of its last product."""
        x = layer.linear(name, x)
        return self._layer_norm(layer, f"{name}_norm", x) if self.is_gemma else x

    def _turns(self, places: jax.Array) -> Callable[[Layer], tuple[jax.Array, jax.Array]]:
        """Gives a layer's turns at `places`. They are worked out once for all layers that have the same rates."""
        distinct = list(dict.fromkeys(self.ropes))
        turns = [rope.turns(places) for rope in distinct]
        if len(distinct) == 1:
            return lambda layer: turns[0]
        choices = jnp.asarray(np.array([distinct.index(rope) for rope in self.ropes], np.int32))
        return lambda layer: jax.tree.map(functools.partial(lax.select_n, layer.pick(choices)), *turns)

    def _sees(self, layer: Layer, distance: jax.Array) -> jax.Array:
        """Whether a token attends to the one that lies `distance` before it."""
        return (distance >= 0) & (distance < layer.pick(jnp.asarray(np.array(self.windows, np.int32))))

    def _project(
        self, layer: Layer, x: jax.Array, turns: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Scaled queries [B, K, T, G, H, D], and keys and values [B, K, T, G, D]."""
        x = self._layer_norm(layer, "attention_norm", x)
        shared = self.groups * self.head_size
        queries, keys, values = (
            einops.rearrange(part, "... (heads d) -> ... heads d", d=self.head_size)
            for part in layer.joined(
                "attention", x, query=self.heads * self.head_size, key=shared, value=shared
            )
        )
        if self.head_norms:
            queries = self._layer_norm(layer, "query_norm", queries)
            keys = self._layer_norm(layer, "key_norm", keys)
        queries = rotate(queries, turns) * self.query_scale
        return (
            einops.rearrange(queries, "... (g h) d -> ... g h d", g=self.groups),
            rotate(keys, turns),
            values,
        )

    def _mix(self, layer: Layer, x: jax.Array, attended: jax.Array) -> jax.Array:
        """The rest of a layer, after its attention."""
        x += self._added(layer, "output", attended)
        normed = self._layer_norm(layer, "mlp_norm", x)
        gate, up = layer.joined("mlp", normed, gate=self.inner_width, up=self.inner_width)
        return x + self._added(layer, "down", ACTIVATIONS[self.activation](gate) * up)


def _read_sliding_layers(config: Config) -> list[bool]:
    """Which layers attend within the sliding window, if the model has one."""
    kind = config.get("model_type")
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    types = config.get("layer_types")
    if types is None and kind.startswith("gemma"):
        period = 2 if kind == "gemma2" else config.integer("sliding_window_pattern", 6)
        return [(layer + 1) % period != 0 for layer in range(count)]
    if types is None:
        first_sliding = 0 if kind in ("llama", "mistral") else config.integer("max_window_layers", least=0)
        return [layer >= first_sliding for layer in range(count)]
    if not isinstance(types, list) or len(types) != count or any(name not in _LAYER_TYPES for name in types):
        raise config.unsupported("layer_types", f"each of the {count} layers is {' or '.join(_LAYER_TYPES)}")
    return [name == "sliding_attention" for name in types]


def _rope_config(config: Config, sliding: bool) -> Config:
    """Gemma 3's sliding layers have rates of their own, which `rope_scaling` leaves alone."""
    if config.get("model_type") != "gemma3_text":
        return config
    theta = config.get("rope_local_base_freq", 10_000) if sliding else config.get("rope_theta", 1_000_000)
    own = config.get("rope_parameters", {}).get(_LAYER_TYPES[sliding]) or {}
    scaling = {} if sliding else config.get("rope_scaling", {})
    return Config(
        config.path,
        config.values | {"rope_theta": theta, "rope_scaling": None, "rope_parameters": own | scaling},
    )
