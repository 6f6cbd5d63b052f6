"""Passes dataclasses, and callers' own objects, through `jax.jit`."""

import dataclasses
import enum
import functools
import hashlib
import logging
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from static_dist._base._captured import captured

# Arrays that cannot change, and objects that lead to the whole program rather than to a model's weights.
_NOT_OPENED = (jax.Array, np.ndarray, type, enum.Enum, types.ModuleType, logging.Logger)


def static(**kwargs: Any) -> Any:
    """A dataclass field that is part of a pytree's structure."""
    return dataclasses.field(metadata={"static": True}, **kwargs)


class Setting:
    """Any value as part of the key under which a compiled program is kept."""

    def __init__(self, value: Any, contents: tuple[object, ...] = ()):
        self.value = value
        self._key = _identity(value), contents

    @classmethod
    def with_contents(cls, value: Any) -> "Setting":
        """A key that also changes when something inside `value` does, such as the weights that it holds."""
        return cls(value, tuple(_contents(value, seen=set())))

    @classmethod
    def of_function(cls, function: Any) -> "Setting":
        """A key that also changes when something that `function` reads from a closure, a global or `self` does."""
        return cls(function, tuple(map(_state, captured(function))))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Setting) and self._key == other._key


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArraysAndSettings:
    """A caller's value as a pytree in which only the arrays are traced. All else arrives as it was."""

    arrays: list[jax.Array | np.ndarray | None]
    settings: tuple[Setting | None, ...] = static()
    structure: jax.tree_util.PyTreeDef = static()

    @classmethod
    def of(cls, value: Any) -> "ArraysAndSettings":
        leaves, structure = jax.tree.flatten(value)
        arrays = [leaf if isinstance(leaf, jax.Array | np.ndarray) else None for leaf in leaves]
        settings = tuple(
            Setting.with_contents(leaf) if array is None else None
            for leaf, array in zip(leaves, arrays, strict=True)
        )
        return cls(arrays, settings, structure)

    @property
    def value(self) -> Any:
        pairs = zip(self.arrays, self.settings, strict=True)
        return self.structure.unflatten(setting.value if setting else array for array, setting in pairs)


class _SameObject:
    """Compares by identity. It keeps the object alive, so that no other one gets its address."""

    def __init__(self, value: object):
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and self._value is other._value


def _identity(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        return _SameObject(value)
    return type(value), value


def _state(value: object) -> object:
    """A NumPy array can change in place."""
    if isinstance(value, np.ndarray) and value.flags.writeable:
        return value.shape, value.dtype, hashlib.sha256(value.tobytes()).digest()
    return _identity(value)


def _contents(value: object, seen: set[int]) -> Iterator[object]:
    """A key for each value that can be reached through attributes and containers."""
    if isinstance(value, types.FunctionType):
        yield from map(_state, captured(value))
    elif isinstance(value, _NOT_OPENED) or id(value) in seen or (parts := _parts(value)) is None:
        yield _state(value)
    else:
        seen.add(id(value))
        yield type(value), len(parts)
        for part in parts:
            yield from _contents(part, seen)


def _parts(value: object) -> list[object] | None:
    """What an object holds, or None if that cannot be seen."""
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple | set):
        return list(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    slots = [name for base in type(value).__mro__ for name in getattr(base, "__slots__", ())]
    attributes = [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
    return attributes or None
