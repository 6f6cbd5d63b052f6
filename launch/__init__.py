"""The command line, and the form in which it takes a model."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from static_dist._search import Model
else:

    def __getattr__(name: str) -> object:
        """`__main__` must run before JAX is imported."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("static_dist._search"), name)


__all__ = ["Model"]
