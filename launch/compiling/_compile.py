"""Compiles the search from shapes alone, for TPUs and GPUs that this machine need not have. Nothing is run."""

import functools
import importlib.util
import math
import os
import tempfile

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._search import Model, search_prompts
from static_dist.models import checkpoint_shapes
from static_dist.retrieval import untrained_model
from static_dist.sharding import (
    MeshConfig,
    Plan,
    build_mesh,
    planned_shapes,
)

PROMPT_TOKENS = 16
# With these, libtpu asks no metadata server and sends no telemetry.
_TPU_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
_GPUS_A_HOST = 8
# An H100 SXM, as the text of XLA's GpuTargetConfigProto. The limits on a grid are CUDA's, for every card.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128

  threads_per_core_limit: 2048
  threads_per_block_limit: 1024
  threads_per_warp: 32
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535

  device_memory_size: 84942979072
  memory_bandwidth: 3350000000000
  l2_cache_size: 52428800
  shared_memory_per_core: 233472
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
}
"""


def absent_mesh(config: MeshConfig) -> Mesh:
    """The config's mesh, of devices that only the compiler knows. JAX itself is kept to the CPU."""
    if config.platform == "gpu":
        return build_mesh(config, _absent_gpus(config))
    if config.platform == "tpu" and config.topology is not None:
        return build_mesh(config, _absent_tpus(config, config.topology))
    raise ValueError(
        "--compile needs a TPU config with a topology, such as tpu-v5e-16, or a GPU config, such as gpu-8"
    )


def describe_absent(config: MeshConfig) -> str:
    """The hardware that `absent_mesh` stands for."""
    if config.platform == "gpu":
        return f"{config.planned_devices} × H100"
    return f"{config.slices} × {config.topology}"


def _absent_tpus(config: MeshConfig, topology: str) -> list[jax.Device]:
    if importlib.util.find_spec("libtpu") is None:
        raise ValueError(
            "--compile needs the TPU compiler: install the 'tpu' extra, in an environment of its own"
        )
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(_TPU_OFFLINE)
    os.environ.setdefault("TPU_LOG_DIR", tempfile.gettempdir())
    slices = {"num_slices": config.slices} if config.slices > 1 else {}
    try:
        return topologies.get_topology_desc(topology, "tpu", **slices).devices
    except RuntimeError as error:
        raise ValueError(f"the compiler does not know the topology {topology}: {error}") from None


def _absent_gpus(config: MeshConfig) -> list[jax.Device]:
    jax.config.update("jax_platforms", "cpu")  # which also keeps the plugin from looking for a driver
    gpus_a_host = min(config.planned_devices, _GPUS_A_HOST)
    hosts = math.ceil(config.planned_devices / gpus_a_host)
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=_H100, topology=f"1x{hosts}x{gpus_a_host}"
        ).devices
    except NotImplementedError:
        raise ValueError(
            "--compile needs the GPU compiler: install the 'cuda-compiler' extra, in an environment of its own"
        ) from None


def checkpoint_model(plan: Plan, mesh: Mesh, name: str, dtype: str) -> Model:
    """A checkpoint's model, with shapes for weights. Which tokens stand for the codes changes no shape."""
    constraint, _ = planned_shapes(plan, mesh)
    checkpoint = checkpoint_shapes(name, mesh=mesh, dtype=dtype)
    if constraint.vocab_size > checkpoint.vocab_size:
        raise ValueError(
            f"the index has {constraint.vocab_size:,} codes a level, but {name} has only "
            f"{checkpoint.vocab_size:,} tokens; give the checkpoint that this index is for"
        )
    tokens = np.arange(constraint.length * constraint.vocab_size) % checkpoint.vocab_size
    return checkpoint.model(constraint, token_map=tokens.reshape(constraint.length, -1))


def trace_search(plan: Plan, mesh: Mesh, beam_size: int, model: Model | None = None) -> jax.stages.Traced:
    """The search of the planned index, around `model` or else the bundled transformer."""
    constraint, layout = planned_shapes(plan, mesh)
    model = model or untrained_model(constraint.length, constraint.vocab_size)
    batch_axes, _ = layout.split(plan.batch_size, 1)
    copied = NamedSharding(mesh, PartitionSpec())
    by_request = NamedSharding(mesh, PartitionSpec(batch_axes or None))

    def shape_on_mesh(weight: np.ndarray | jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(weight.shape, weight.dtype, sharding=getattr(weight, "sharding", copied))

    params = jax.tree.map(shape_on_mesh, model.params)
    prompts = jax.ShapeDtypeStruct((plan.batch_size, PROMPT_TOKENS), np.int32, sharding=by_request)
    lengths = jax.ShapeDtypeStruct((plan.batch_size,), np.int32, sharding=by_request)
    search = jax.jit(
        functools.partial(search_prompts, model, beam_size=beam_size), keep_unused=True, out_shardings=copied
    )
    return search.trace(params, constraint, prompts, lengths)


def compile_search(plan: Plan, mesh: Mesh, beam_size: int, model: Model | None = None) -> jax.stages.Compiled:
    try:
        return trace_search(plan, mesh, beam_size, model).lower().compile()
    except jax.errors.JaxRuntimeError as error:
        raise ValueError(f"the compiler refused the search: {str(error).splitlines()[0]}") from None
