"""What the families of models share: the interface, products with weights, norms and activations.

Shape letters, here and in the other files: N layers, B requests, K beams, T new tokens, P prompt tokens, S cached
steps, E the model's width, M its vocabulary, and G groups of H query heads of size D that share keys and values.

Activations are float32 [B, K, T, E]. Only the operands of products take the weights' type.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jax import lax

from static_dist._constraint import Position

Params = dict[str, Any]  # nested, with arrays or tuples of arrays at the leaves

# On the CPU, a product with up to this many rows of activations is faster with the weights as its first operand.
_FEW_ROWS = 128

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
    """An einsum in the type of `stored`, summed in float32."""
    return _einsum(formula, x.astype(stored.dtype), stored)


def _einsum(formula: str, left: jax.Array, right: jax.Array) -> jax.Array:
    # By default, accelerators round float32 operands to fewer bits.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else None
    return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=jnp.float32)


@jax.jit  # so that it is traced once for all layers
def _times_matrix(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    """`rows` [rows, inputs] times `matrix` [outputs, inputs], which is how checkpoints store it."""

    def rows_first() -> jax.Array:
        return _einsum("ri,oi->ro", rows, matrix)

    def matrix_first() -> jax.Array:
        # The barrier keeps XLA from folding the transpose into the product, which would swap the operands back.
        return lax.optimization_barrier(_einsum("oi,ri->or", matrix, rows)).T

    rows = rows.astype(matrix.dtype)
    matrix = matrix.reshape(-1, matrix.shape[-1])  # a joined one has an axis of shares
    if len(rows) > _FEW_ROWS:
        return rows_first()
    return lax.platform_dependent(cpu=matrix_first, default=rows_first)


def _by_rows(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies `function` to `x` with all axes but the last flattened."""
    return function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def linear(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x` [..., inputs] times `matrix` [outputs, inputs]."""
    return _by_rows(functools.partial(_times_matrix, matrix=matrix), x)


def embed(table: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take(table, tokens, axis=0, mode="clip").astype(jnp.float32)


def rms_norm(x: jax.Array, scale: jax.Array, epsilon: float) -> jax.Array:
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + epsilon) * _like(x, scale)


def soft_cap(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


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
            branches = [functools.partial(_times_matrix, matrix=matrix) for matrix in matrices]
            y = _by_rows(functools.partial(lax.switch, self.number, branches), x)
        else:
            y = linear(x, self.pick(matrices))
        return self._with_bias(name, y)

    def joined(self, name: str, x: jax.Array, **widths: int) -> list[jax.Array]:
        """`linear` for each part of a `Joined` weight. `widths` has the parts' names and outputs, in order."""
        shares = jax.tree.leaves(self.weights[name])[0].shape[-3]
        by_share = einops.rearrange(self.linear(name, x), "... (share o) -> ... share o", share=shares)
        parts = lax.split(by_share, [width // shares for width in widths.values()], axis=by_share.ndim - 1)
        return [
            self._with_bias(part_name, einops.rearrange(part, "... share o -> ... (share o)"))
            for part_name, part in zip(widths, parts, strict=True)
        ]

    def _with_bias(self, name: str, y: jax.Array) -> jax.Array:
        bias = self.weights.get(f"{name}_bias")
        return y if bias is None else y + _like(y, self.pick(bias))


def over_layers(
    body: Callable[[Layer, Any], tuple[Any, Any]], weights: Params, count: int, carry: Any
) -> tuple[Any, Any]:
    """Scans `body(layer, carry) -> (carry, output)`, which is traced and compiled only once."""
    numbers = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(lambda carry, number: body(Layer(weights, number), carry), carry, numbers)
