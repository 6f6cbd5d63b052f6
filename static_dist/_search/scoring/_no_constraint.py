"""What stands in for the constraint when sequences are scored under none."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from static_dist._base import Layout, pack_flags, static
from static_dist._constraint import PackedConstraint, Sizes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoConstraint(PackedConstraint):
    """Allows any of a model's tokens, and a sequence may stop anywhere. A beam's state says only that it lives."""

    _model_size: int = static()
    _length: int = static()
    _placement: Layout = static(default=Layout())

    @property
    def _sizes(self) -> Sizes:
        return Sizes(vocab_size=self._model_size, length=self._length, end_token=None)

    @property
    def _layout(self) -> Layout:
        return self._placement

    def _start(self, batch: int, beams: int) -> jax.Array:
        return jnp.ones((batch, beams, 1), jnp.uint32)

    def _masks(self, state: jax.Array, levels: range) -> jax.Array:
        return pack_flags(jnp.broadcast_to(state > 0, (*state.shape[:2], self.vocab_size)))

    def _follow(self, state: jax.Array, tokens: jax.Array, levels: range) -> jax.Array:
        return self._keep(state, (tokens >= 0) & (tokens < self.vocab_size))

    def _finished(self, state: jax.Array) -> jax.Array:
        return ~self._dead(state)

    def needed_codes(self) -> int:
        return 1


def layout_like(first_logits: jax.Array) -> Layout:
    """With no constraint to name a mesh, the requests are split as the model has split them."""
    sharding = jax.typeof(first_logits).sharding
    return _ExplicitLayout(sharding.mesh, sharding.spec[0]) if sharding.mesh.explicit_axes else Layout()


@dataclasses.dataclass(frozen=True)
class _ExplicitLayout(Layout):
    mesh: AbstractMesh
    batch_axes: str | tuple[str, ...] | None

    def partition(self, function: Callable[..., Any], batch: int, beams: int) -> Callable[..., Any]:
        def run(*args: object) -> object:
            with jax.sharding.use_abstract_mesh(self.mesh):
                by_request = PartitionSpec(self.batch_axes)
                axes = self.mesh.explicit_axes
                return jax.sharding.auto_axes(function, axes=axes, out_sharding=by_request)(*args)

        return run
