"""Compiles the search for a TPU slice on a machine that has none."""

import collections
import functools
import importlib.util
import os
import re
import tempfile

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._search import search_prompts
from static_dist.retrieval import _untrained_model as untrained_model
from static_dist.sharding import (
    Plan,
    _build_mesh as build_mesh,
    _Config as Config,
    _place_shapes as place_shapes,
)

# With these, libtpu asks no metadata server and sends no telemetry.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_PROMPT_TOKENS = 16
_COLLECTIVE = re.compile(
    r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-start)?\("
)


def compile_search(plan: Plan, mesh: Mesh, beam_size: int) -> jax.stages.Compiled:
    """The search of the planned index, around the bundled transformer. Only shapes are needed, and nothing runs."""
    constraint, layout = place_shapes(plan._outline, mesh)
    model = untrained_model(constraint.length, constraint.vocab_size)
    batch_axes, _ = layout.split(plan.batch_size, 1)
    copied = NamedSharding(mesh, PartitionSpec())
    by_request = NamedSharding(mesh, PartitionSpec(batch_axes or None))
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=copied), model.params)
    prompts = jax.ShapeDtypeStruct((plan.batch_size, _PROMPT_TOKENS), np.int32, sharding=by_request)
    lengths = jax.ShapeDtypeStruct((plan.batch_size,), np.int32, sharding=by_request)
    search = jax.jit(functools.partial(search_prompts, model, beam_size=beam_size), keep_unused=True)
    try:
        return search.lower(params, constraint, prompts, lengths).compile()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"the compiler refused the search: {str(error).splitlines()[0]}") from None


def absent_tpu_mesh(config: Config) -> Mesh:
    """The config's mesh, of devices that the TPU compiler describes."""
    if config.platform != "tpu" or config.topology is None:
        raise ValueError("--compile needs a TPU config with a topology, such as tpu-v5e-16")
    if importlib.util.find_spec("libtpu") is None:
        raise ValueError(
            "--compile needs the TPU compiler: install the 'tpu' extra, in an environment of its own"
        )
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(_OFFLINE)
    os.environ.setdefault("TPU_LOG_DIR", tempfile.gettempdir())
    slices = {"num_slices": config.slices} if config.slices > 1 else {}
    try:
        devices = topologies.get_topology_desc(config.topology, "tpu", **slices).devices
    except RuntimeError as error:
        raise ValueError(f"the compiler does not know the topology {config.topology}: {error}") from None
    return build_mesh(config, devices)


def count_collectives(compiled: jax.stages.Compiled) -> dict[str, int]:
    """How often each collective stands in the program's text."""
    return dict(collections.Counter(_COLLECTIVE.findall(compiled.as_text() or "")))
