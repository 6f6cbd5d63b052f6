"""Runs a `Model` and the search as one program on a mesh."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from static_dist._constraint import Constraint, check_constraint
from static_dist._search import Model, SearchResult, search_prompts
from static_dist.retrieval._batching import Batch


class JaxBackend:
    def __init__(self, model: Model, mesh: Mesh, options: Mapping[str, Any]):
        self._everywhere = NamedSharding(mesh, PartitionSpec())
        self._by_request = NamedSharding(mesh, PartitionSpec(request_axes(mesh)))
        self._params = jax.tree.map(self._on_mesh, model.params)
        self._search = jax.jit(
            functools.partial(search_prompts, model, **options),
            static_argnames="needed_codes",
            out_shardings=self._everywhere,
        )

    def search(self, batch: Batch, constraint: Constraint) -> SearchResult:
        prompts = _spread(batch.prompts(), self._by_request)
        lengths = _spread(batch.lengths(), self._by_request)
        numbers = _spread(batch.numbers(), self._by_request)
        needed_codes = check_constraint(constraint)._needed_codes()
        return self._search(self._params, constraint, prompts, lengths, numbers, needed_codes=needed_codes)

    def weights_digest(self) -> str:
        """The same on every mesh. In a job of several processes, all of them must ask for it."""
        gather = jax.jit(lambda leaf: leaf, out_shardings=self._everywhere)
        total = hashlib.sha256()
        for leaf in jax.tree.leaves(self._params):
            whole = leaf if leaf.is_fully_replicated else gather(leaf)
            total.update(f"{leaf.dtype}{leaf.shape}".encode())
            # Read through one shard: the array itself would keep its copy on the host for good.
            total.update(np.asarray(whole.addressable_data(0)).reshape(-1).view(np.uint8).data)
        return total.hexdigest()

    def _on_mesh(self, leaf: ArrayLike) -> jax.Array:
        """Copies weights to every device, unless the model has placed them itself."""
        if isinstance(leaf, jax.Array) and leaf.sharding.device_set == self._everywhere.device_set:
            return leaf
        return _spread(np.asarray(leaf), self._everywhere)


def request_axes(mesh: Mesh) -> tuple[str, ...]:
    """The axes that split a batch's requests."""
    return tuple(axis for axis in mesh.axis_names if axis not in ("beam", "model"))


def _spread(array: np.ndarray, sharding: NamedSharding) -> jax.Array:
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
