import os

# Child processes and PyTorch use the same GPU, of which JAX would take 75% at once.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
