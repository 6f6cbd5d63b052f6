"""The bundled transformer, which lives in `static_dist.retrieval`."""

from static_dist.retrieval import _untrained_model as make_model

__all__ = ["make_model"]
