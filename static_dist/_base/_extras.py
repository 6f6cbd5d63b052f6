"""Imports what only an extra installs."""

import importlib
from typing import Any


def optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"this needs {module}: install static-dist with the '{extra}' extra") from None
