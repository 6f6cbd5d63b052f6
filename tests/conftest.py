"""Eight simulated devices, and stricter rules than users have. Set JAX_PLATFORMS=cuda,cpu to use a GPU too."""

import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# The programs here are tiny, so compiling them is nearly all of the time.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
