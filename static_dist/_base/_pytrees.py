"""Dataclasses as JAX pytrees."""

import dataclasses
from typing import Any


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **kwargs)
