"""Eight simulated devices, and stricter rules than users have. Set JAX_PLATFORMS=cuda,cpu to use a GPU too."""

import os
import signal
from importlib.metadata import version
from pathlib import Path

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that the workers can share a GPU
# The programs here are tiny, so compiling them is nearly all of the time. They are cached, for the commands
# that tests start as well, and are not optimized unless `make test-optimized` asks for what users get.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
if not os.environ.get("OPTIMIZED"):
    quicker = " --xla_backend_optimization_level=0"
    if version("jaxlib").startswith("0.10."):  # XLA aborts at a flag that it does not know
        quicker += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        quicker += " --xla_llvm_disable_expensive_passes=true"
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + quicker

import hypothesis
import jax
import pytest
import tokenizers

# A shell starts background jobs with Ctrl-C ignored, and nohup with hang-ups ignored. The commands under test would
# inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
if os.environ["JAX_PLATFORMS"] != "cpu":
    jax.devices()  # or the first test with a CPU config would keep its whole process off the GPU

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tokenizer_file(tmp_path_factory):
    """A small byte-level tokenizer. Token 0 ends a text, and some others end or begin within a character."""
    text = 'yes yesterday ab abc ba 12 3.5 {"name": "é€", "tags": [true, null]}, € é€a ₭ 😀😁 😀a Oslo Lima'
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], 300, 1, False, ["<|endoftext|>", "<|think|>"])
    tokenizer.save(path := str(tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return path
