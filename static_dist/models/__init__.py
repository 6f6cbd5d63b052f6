"""Hugging Face checkpoints in plain JAX: Llama-like models and T5. It needs the `models` extra.

`load_checkpoint` reads a checkpoint's weights onto their devices, and `Checkpoint.model` gives the functions that
a search calls. Nothing here imports PyTorch or runs code from a checkpoint.
"""

from static_dist.models._checkpoint import (
    Checkpoint,
    PageReader,
    checkpoint_shapes,
    load_checkpoint,
    page_reader,
)
from static_dist.models._pool import PagedMemory, Pieces, Pool
from static_dist.models._weights import MODEL_AXIS

__all__ = ["Checkpoint", "load_checkpoint"]
