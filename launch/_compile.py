"""Compiles the search for a TPU slice on a machine that has none."""

import collections
import functools
import importlib.util
import os
import re
import tempfile
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._index import Outline
from static_dist._search import search_prompts
from static_dist._trie import Filter, IndexConstraint
from static_dist.launch import _transformer
from static_dist.sharding import (
    _COPY_BYTES as COPY_BYTES,
    _assemble as assemble,
    _Config as Config,
    _Devices as Devices,
    _Frame as Frame,
    _mesh_layout as mesh_layout,
    _mesh_over as mesh_over,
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


def compile_search(outline: Outline, config: Config, batch: int, beam_size: int) -> Any:
    mesh = absent_mesh(config)
    layout = mesh_layout(mesh)
    frame = Frame.around(outline, mesh.shape["index"], COPY_BYTES, outline.bits_per_edge)
    trie = assemble(frame, frame.cuts, None, layout, Devices(mesh, layout.index_axes).describe)
    constraint = IndexConstraint((trie,), Filter())
    model = _transformer.make_model(outline.length, outline.vocab_size)
    everywhere = NamedSharding(mesh, PartitionSpec())
    split = NamedSharding(mesh, PartitionSpec(layout.split(batch, 1)[0] or None))
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), model.params)
    inputs = [
        jax.ShapeDtypeStruct(shape, np.int32, sharding=split) for shape in ((batch, _PROMPT_TOKENS), (batch,))
    ]
    search = jax.jit(functools.partial(search_prompts, model, beam_size=beam_size), keep_unused=True)
    try:
        return search.lower(params, constraint, *inputs).compile()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"the compiler refused the search: {str(error).splitlines()[0]}") from None


def absent_mesh(config: Config) -> Mesh:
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
    return mesh_over(devices, config.shape(len(devices)))


def collectives(program: str) -> dict[str, int]:
    """How often each collective stands in a compiled program's text."""
    return dict(collections.Counter(_COLLECTIVE.findall(program)))
