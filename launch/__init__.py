"""The command line, and the form in which it takes a model."""

from static_dist._search import Model

__all__ = ["Model"]
