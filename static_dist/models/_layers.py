"""What the families of models share: the interface, products with weights, norms and activations.

Shape letters, here and in the other files: N layers, B requests, K beams, T new tokens, P prompt tokens, S cached
steps, E the model's width, M its vocabulary, and G groups of H query heads of size D that share keys and values.

Activations are float32 [B, K, T, E]. Only the operands of products take the weights' type.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from static_dist._constraint import Position

Params = dict[str, Any]  # nested, with arrays or tuples of arrays at the leaves

_tanh_gelu = functools.partial(jax.nn.gelu, approximate=True)
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


def product(formula: str, x: jax.Array, stored: jax.Array) -> jax.Array:
    """An einsum in the type of `stored`, summed in float32. Accelerators would round float32 operands by default."""
    precision = lax.Precision.HIGHEST if stored.dtype == jnp.float32 else None
    return jnp.einsum(
        formula, x.astype(stored.dtype), stored, precision=precision, preferred_element_type=jnp.float32
    )


@jax.jit  # so that it is traced once for all layers
def project(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x` [..., inputs] times `matrix` [outputs, inputs], which is how checkpoints store it."""
    return product("...i,oi->...o", x, matrix)


def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take(table, tokens, axis=0, mode="clip").astype(jnp.float32)


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * _like(x, scale)


def _like(x: jax.Array, vector: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector.astype(jnp.float32), x.shape)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One layer's view of the weights of all layers, inside the loop over them."""

    weights: Params
    number: Position

    def pick(self, stacked: jax.Array) -> jax.Array:
        return lax.dynamic_index_in_dim(stacked, self.number, keepdims=False, allow_negative_indices=False)

    def norm(self, name: str, x: jax.Array, epsilon: float) -> jax.Array:
        return rms_norm(x, self.pick(self.weights[name]), epsilon)

    def linear(self, name: str, x: jax.Array) -> jax.Array:
        matrices = self.weights[name]
        if isinstance(matrices, tuple):  # a branch reads its matrix where it lies
            y = lax.switch(self.number, [functools.partial(project, matrix=m) for m in matrices], x)
        else:
            y = project(x, self.pick(matrices))
        bias = self.weights.get(f"{name}_bias")
        return y if bias is None else y + _like(y, self.pick(bias))


def over_layers(
    body: Callable[[Layer, Any], tuple[Any, Any]], weights: Params, count: int, carry: Any
) -> tuple[Any, Any]:
    """Scans `body(layer, carry) -> (carry, output)`, which is traced and compiled only once."""
    numbers = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(lambda carry, number: body(Layer(weights, number), carry), carry, numbers)
