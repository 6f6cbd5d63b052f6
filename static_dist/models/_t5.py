"""T5: an encoder reads the prompt, and a decoder writes the output after its start token."""

import dataclasses
import math
from collections.abc import Iterable
from typing import ClassVar

import einops
import jax
import jax.numpy as jnp
import numpy as np

from static_dist._constraint import Position
from static_dist.models._attention import (
    Cache,
    Context,
    KeyShape,
    Memory,
    Prefix,
    attend,
    attend_in_blocks,
    attend_to_prefix,
    attend_with_cache,
    bias_for,
)
from static_dist.models._config import MAX_LAYERS, Config, read_json
from static_dist.models._layers import ACTIVATIONS, Layer, Params, embed, over_layers, rms_norm
from static_dist.models._pool import PagedMemory, Pieces, Pool
from static_dist.models._weights import Joined, Weight, WeightFiles

_EMBEDDINGS = ("encoder.embed_tokens.weight", "shared.weight", "decoder.embed_tokens.weight")
_FEED_FORWARDS = (*ACTIVATIONS, *(f"gated-{name}" for name in ACTIVATIONS))


@dataclasses.dataclass(frozen=True, kw_only=True)
class T5:
    """A model's settings, and the passes over its weights. Each head has its own keys, so H is 1."""

    logit_cap: ClassVar = None
    ignored_weights: ClassVar = (
        *_EMBEDDINGS,
        "lm_head.weight",
        "EncDecAttention.relative_attention_bias.weight",
    )

    vocab_size: int
    width: int
    inner_width: int
    heads: int
    head_size: int
    encoder_layers: int
    decoder_layers: int
    buckets: int  # distances between tokens fall into so many classes, each with a learned bias
    max_distance: int
    epsilon: float
    activation: str
    gated: bool
    output_scale: float
    start_tokens: tuple[int, ...]  # what the decoder reads before the output
    tied: bool

    @classmethod
    def from_config(cls, config: Config) -> "T5":
        feed_forward = config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.removeprefix("gated-")
        width = config.integer("d_model", 512)
        encoder_layers = config.integer("num_layers", 6, most=MAX_LAYERS)
        buckets = config.integer("relative_attention_num_buckets", 32, least=4)
        tied = bool(config.get("tie_word_embeddings", True))
        # transformers 4 scales the output if it is tied. 5 calls every T5 tied, and has a key for the scaling.
        scaled = config.get("scale_decoder_outputs", tied)
        return cls(
            vocab_size=config.integer("vocab_size", 32_128),
            width=width,
            inner_width=config.integer("d_ff", 2048),
            heads=config.integer("num_heads", 8),
            head_size=config.integer("d_kv", 64),
            encoder_layers=encoder_layers,
            decoder_layers=config.integer("num_decoder_layers", encoder_layers, most=MAX_LAYERS),
            buckets=buckets,
            max_distance=config.integer("relative_attention_max_distance", 128, least=buckets // 2 + 1),
            epsilon=config.number("layer_norm_epsilon", 1e-6),
            activation=config.choice("dense_act_fn", ACTIVATIONS, activation),
            gated=bool(config.get("is_gated_act", feed_forward.startswith("gated-"))),
            output_scale=width**-0.5 if scaled else 1.0,
            start_tokens=(_read_start_token(config),),
            tied=tied,
        )

    def weights(self, files: WeightFiles) -> Params:
        """The tree of `params`, with a `Weight` for each array."""
        embedding = files.first(*_EMBEDDINGS, "lm_head.weight")
        decoder_embedding = files.first("decoder.embed_tokens.weight", "shared.weight")
        unembedding = files.first("lm_head.weight", "shared.weight") if self.tied else "lm_head.weight"
        tables = {"embedding": embedding}
        if files.differs(decoder_embedding, embedding):
            tables["decoder_embedding"] = decoder_embedding
        if not self.tied or files.differs(unembedding, embedding):
            tables["unembedding"] = unembedding
        shape = (self.vocab_size, self.width)
        return {
            **{key: Weight(name, shape, split=0, pad=True) for key, name in tables.items()},
            "encoder": self._stack_weights("encoder", self.encoder_layers),
            "decoder": self._stack_weights("decoder", self.decoder_layers),
        }

    def _stack_weights(self, stack: str, count: int) -> Params:
        def in_layers(name: str, *shape: int, split: int | None = None) -> Weight:
            return Weight(f"{stack}.block.{{}}.layer.{name}.weight", shape, split=split, layers=count)

        def joined(module: str, names: Iterable[str], outputs: int) -> Joined:
            return Joined(tuple(in_layers(f"{module}.{name}", outputs, self.width) for name in names))

        all_heads = self.heads * self.head_size
        last = (
            2 if stack == "decoder" else 1
        )  # a block's parts are numbered, and the feed-forward one is last
        inner = ("wi_0", "wi_1") if self.gated else ("wi",)
        layers = {
            "self_norm": in_layers("0.layer_norm", self.width),
            "self_attention": joined("0.SelfAttention", "qkv", all_heads),
            "self_output": in_layers("0.SelfAttention.o", self.width, all_heads, split=1),
            "mlp_norm": in_layers(f"{last}.layer_norm", self.width),
            "mlp": joined(f"{last}.DenseReluDense", inner, self.inner_width),
            "down": in_layers(f"{last}.DenseReluDense.wo", self.width, self.inner_width, split=1),
        }
        if stack == "decoder":
            layers |= {
                "cross_norm": in_layers("1.layer_norm", self.width),
                "cross_query": in_layers("1.EncDecAttention.q", all_heads, self.width, split=0),
                "cross_memory": joined("1.EncDecAttention", "kv", all_heads),
                "cross_output": in_layers("1.EncDecAttention.o", self.width, all_heads, split=1),
            }
        biases = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        return {
            "layers": layers,
            "distance_biases": Weight(biases, (self.buckets, self.heads)),
            "final_norm": Weight(f"{stack}.final_layer_norm.weight", (self.width,)),
        }

    def prefill(self, params: Params, prompts: jax.Array, lengths: jax.Array) -> tuple[jax.Array, Context]:
        """The input of the output layer after the start tokens, [B, 1, 1, E], and their keys and the prompts'."""
        encoded = self._encode(params, prompts, lengths)

        def body(layer: Layer, _: None) -> tuple[None, Memory]:
            return None, self._prompt_keys(layer, encoded, params["embedding"].dtype)

        _, memory = over_layers(body, params["decoder"]["layers"], self.decoder_layers, None)
        return self.after_pages(params, memory, lengths)

    def key_shape(self, dtype: jnp.dtype) -> KeyShape:
        return KeyShape(self.decoder_layers, self.heads, self.head_size, dtype)

    def read_pieces(self, params: Params, memory: PagedMemory, pieces: Pieces) -> Pool:
        """Fills the pages of a whole prompt for each row."""
        encoded = self._encode(params, pieces.tokens, pieces.counts)

        def body(layer: Layer, pool: Pool) -> tuple[Pool, None]:
            return pool.write(layer, pieces.pages, self._prompt_keys(layer, encoded, pool.dtype)), None

        return over_layers(body, params["decoder"]["layers"], self.decoder_layers, memory.pool)[0]

    def after_pages(self, params: Params, memory: Prefix, lengths: jax.Array) -> tuple[jax.Array, Context]:
        """As `prefill`, for prompts that have been read."""
        places = jnp.arange(len(self.start_tokens), dtype=jnp.int32)
        bias = self._decoder_bias(params, places[:, None] - places[None])

        def body(layer: Layer, x: jax.Array) -> tuple[jax.Array, Memory]:
            queries, keys, values = self._project(layer, x)
            start = Memory.of(keys, values, params["embedding"].dtype)
            x += layer.linear("self_output", attend(queries, start, bias))
            return self._feed_forward(layer, self._read_prompt(layer, x, memory, lengths)), start

        tokens = jnp.tile(jnp.asarray(self.start_tokens, jnp.int32), (len(lengths), 1, 1))
        x = self._embed_output(params, tokens)
        x, start = over_layers(body, params["decoder"]["layers"], self.decoder_layers, x)
        return self._finish(params, x[:, :, -1:]), Context(start, lengths, encoded=memory)

    def extend(
        self, params: Params, context: Context, cache: Cache, tokens: jax.Array, step: Position
    ) -> tuple[jax.Array, Cache]:
        """The input of the output layer after each of `tokens` [B, K, T], the output's from number `step` on."""
        encoded = context.encoded
        assert encoded is not None
        steps = step + jnp.arange(tokens.shape[2], dtype=jnp.int32)
        starts = len(self.start_tokens)
        seen_steps = jnp.arange(-starts, cache.ancestors.shape[2], dtype=jnp.int32)
        bias = self._decoder_bias(params, steps[:, None] - seen_steps[None])

        def body(layer: Layer, carry: tuple[jax.Array, Cache]) -> tuple[tuple[jax.Array, Cache], None]:
            x, cache = carry
            queries, keys, values = self._project(layer, x)
            cache = cache.write(layer, step, keys, values)
            attended = attend_with_cache(
                queries,
                layer,
                prefix=context.prefix,
                prefix_bias_at=lambda _: bias[..., :starts],
                cache=cache,
                cache_bias=bias[..., starts:],
                written=step + tokens.shape[2],
            )
            x += layer.linear("self_output", attended)
            x = self._read_prompt(layer, x, encoded, context.lengths)
            return (self._feed_forward(layer, x), cache), None

        carry = (self._embed_output(params, tokens), cache)
        (x, cache), _ = over_layers(body, params["decoder"]["layers"], self.decoder_layers, carry)
        return self._finish(params, x), cache

    def _encode(self, params: Params, prompts: jax.Array, lengths: jax.Array) -> jax.Array:
        encoder = params["encoder"]
        places = jnp.arange(prompts.shape[1], dtype=jnp.int32)

        def bias_at(query_places: jax.Array) -> jax.Array:
            by_head = self._distance_bias(encoder, query_places[:, None] - places[None], both_ways=True)
            return bias_for(_in_prompt(places, lengths), by_head)

        def body(layer: Layer, x: jax.Array) -> tuple[jax.Array, None]:
            queries, keys, values = self._project(layer, x)
            memory = Memory.of(keys, values, params["embedding"].dtype)
            x += layer.linear("self_output", attend_in_blocks(queries, memory, bias_at))
            return self._feed_forward(layer, x), None

        x = embed(params["embedding"], prompts[:, None])
        x, _ = over_layers(body, encoder["layers"], self.encoder_layers, x)
        return rms_norm(x, encoder["final_norm"], self.epsilon)

    def _decoder_bias(self, params: Params, distance: jax.Array) -> jax.Array:
        by_head = self._distance_bias(params["decoder"], distance, both_ways=False)
        return bias_for(distance[None] >= 0, by_head)

    def _distance_bias(self, stack: Params, distance: jax.Array, *, both_ways: bool) -> jax.Array:
        """float32 [1, G, T, 1, keys], for keys that lie `distance` [T, keys] before their queries."""
        buckets = distance_buckets(self.buckets, self.max_distance, both_ways=both_ways)
        by_distance = embed(stack["distance_biases"], jnp.asarray(buckets)).T
        rows = jnp.clip(distance, -self.max_distance, self.max_distance) + self.max_distance
        return jnp.take(by_distance, rows, axis=1, mode="clip")[None, :, :, None]

    def _by_head(self, x: jax.Array) -> jax.Array:
        return einops.rearrange(x, "... (g d) -> ... g d", g=self.heads)

    def _project(self, layer: Layer, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries [B, K, T, G, 1, D], which T5 does not scale, and keys and values [B, K, T, G, D]."""
        x = layer.norm("self_norm", x, self.epsilon)
        all_heads = self.heads * self.head_size
        projected = layer.joined("self_attention", x, query=all_heads, key=all_heads, value=all_heads)
        queries, keys, values = map(self._by_head, projected)
        return queries[..., None, :], keys, values

    def _prompt_keys(self, layer: Layer, encoded: jax.Array, dtype: jnp.dtype) -> Memory:
        all_heads = self.heads * self.head_size
        keys, values = map(
            self._by_head, layer.joined("cross_memory", encoded, key=all_heads, value=all_heads)
        )
        return Memory.of(keys, values, dtype)

    def _read_prompt(self, layer: Layer, x: jax.Array, prompt: Prefix, lengths: jax.Array) -> jax.Array:
        queries = self._by_head(layer.linear("cross_query", layer.norm("cross_norm", x, self.epsilon)))
        attended = attend_to_prefix(
            queries[..., None, :], layer, prompt, lambda places: bias_for(_in_prompt(places, lengths))
        )
        return x + layer.linear("cross_output", attended)

    def _feed_forward(self, layer: Layer, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        normed = layer.norm("mlp_norm", x, self.epsilon)
        if not self.gated:
            return x + layer.linear("down", activation(layer.linear("mlp", normed)))
        gate, up = layer.joined("mlp", normed, gate=self.inner_width, up=self.inner_width)
        return x + layer.linear("down", activation(gate) * up)

    def _embed_output(self, params: Params, tokens: jax.Array) -> jax.Array:
        return embed(params["decoder_embedding" if "decoder_embedding" in params else "embedding"], tokens)

    def _finish(self, params: Params, x: jax.Array) -> jax.Array:
        return rms_norm(x, params["decoder"]["final_norm"], self.epsilon) * self.output_scale


def distance_buckets(buckets: int, max_distance: int, *, both_ways: bool) -> np.ndarray:
    """The bucket of each distance from -max_distance, for a key after its query, to max_distance.

    Short distances have a bucket each, and the rest share buckets that widen geometrically. Some distances lie
    exactly on an edge, so this rounds in float32 as the model did in training, and not on the device.
    """
    distance = np.arange(-max_distance, max_distance + 1)
    each_way = buckets // 2 if both_ways else buckets
    size = np.abs(distance) if both_ways else np.maximum(distance, 0)
    exact = each_way // 2
    ratio = np.maximum(size, exact).astype(np.float32) / np.float32(exact)
    share = np.log(ratio, dtype=np.float64).astype(np.float32) / np.float32(math.log(max_distance / exact))
    wide = np.minimum(exact + (share * np.float32(each_way - exact)).astype(int), each_way - 1)
    first = np.where(both_ways & (distance < 0), each_way, 0)
    return (first + np.where(size < exact, size, wide)).astype(np.int32)


def _in_prompt(places: jax.Array, lengths: jax.Array) -> jax.Array:
    """bool [B, 1, P]."""
    return places[None, None] < lengths[:, None, None]


def _read_start_token(config: Config) -> int:
    """The token that training put first, else the one that `generate` would, else T5's custom: the padding."""
    key = "decoder_start_token_id"
    padding = config.get("pad_token_id", 0)
    generation = config.path.with_name("generation_config.json")
    if config.get(key) is None and generation.exists():
        config = read_json(generation)
    return config.integer(key, padding, least=0)
