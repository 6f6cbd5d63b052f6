"""Hugging Face checkpoints in plain JAX. It needs the `models` extra."""
