"""PyTorch models of Hugging Face transformers under any constraint. It needs the `torch` extra."""

from static_dist.hf._processor import LogitsProcessor

__all__ = ["LogitsProcessor"]
