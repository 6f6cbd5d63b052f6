"""Passes dataclasses, and callers' own objects and functions, through `jax.jit`."""

import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

# Arrays that cannot change, and objects that lead to the whole program rather than to a model's weights.
_NOT_OPENED = (jax.Array, np.ndarray, type, enum.Enum, types.ModuleType, logging.Logger)
_SCALARS = (bool, int, float, str, np.generic, types.NoneType)
_OUR_PACKAGE = __name__.partition(".")[0]
_ANY_ENTRY = "[]"  # among assigned names: the code assigns to an entry of some container

# A value, and whether it counts if it is a scalar. Arrays always do.
_Part = tuple[object, bool]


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


def captured(function: object) -> list[object]:
    """The arrays, scalars and functions that `function` may read besides its arguments, in a fixed order.

    `jax.jit` would fix those at its first call. This follows closures, defaults, and the globals and attributes that
    the caller's own code names. An attribute that no such code names cannot matter, so a count of requests beside
    the weights causes no compilation.
    """
    walk = _Captures(function)
    while True:  # a function that is met late may name an attribute of an object that was met early
        known = len(walk.names), len(walk.assigned)
        values = list(walk.values())
        if known == (len(walk.names), len(walk.assigned)):
            return values


class _Captures:
    def __init__(self, function: object):
        self._function = function
        self._package = _package(inspect.unwrap(getattr(function, "func", function)))  # type: ignore[arg-type]
        self.names = {"__call__", "__wrapped__"}
        self.assigned: set[str] = set()  # the function's own notes, such as a count of its calls

    def values(self) -> Iterator[object]:
        waiting: list[_Part] = [(self._function, True)]
        seen: set[tuple[int, bool]] = set()
        while waiting:
            value, counts = waiting.pop()
            if isinstance(value, _SCALARS):
                if counts:
                    yield value
            elif (id(value), counts) not in seen and not isinstance(value, jax.core.Tracer | logging.Logger):
                seen.add((id(value), counts))
                if isinstance(value, jax.Array | np.ndarray):
                    yield value
                    continue
                if counts and isinstance(value, types.FunctionType):
                    yield value
                waiting.extend((part, counts and also) for part, also in self._parts(value))

    def _parts(self, value: Any) -> list[_Part]:
        if isinstance(value, types.FunctionType):
            return self._read_by(value)
        if isinstance(value, types.MethodType):
            return [(value.__func__, True), (value.__self__, True)]
        if isinstance(value, functools.partial):
            return [(part, True) for part in (value.func, *value.args, *value.keywords.values())]
        if isinstance(value, property):
            return [(value.fget, True)]
        if isinstance(value, dict | tuple):
            entries = value.values() if isinstance(value, dict) else value
            return [(entry, _ANY_ENTRY not in self.assigned) for entry in entries]
        if isinstance(value, list | collections.deque):
            return [(entry, not {"append", "extend"} & self.names) for entry in value]
        if isinstance(value, type | types.ModuleType):
            return self._named(vars(value)) if self._is_callers(value) else []
        attributes = dict(getattr(value, "__dict__", {}))
        slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
        attributes |= {name: getattr(value, name, None) for name in slots if name in self.names}
        parts = self._named(attributes) + [(base, True) for base in type(value).__mro__]
        if not self._is_callers(type(value)) and _package(type(value)) != _OUR_PACKAGE:
            # A library's code is not read, so any array in its objects may be a weight.
            parts = [(attribute, False) for attribute in attributes.values()] + parts
        return parts

    def _read_by(self, function: types.FunctionType) -> list[_Part]:
        variables = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType():  # it is empty until its variable is assigned
                variables[name] = cell.cell_contents
        if not self._is_callers(function):
            closure = [] if _package(function) == _OUR_PACKAGE else variables.values()
            return [*((value, False) for value in closure), (getattr(function, "__wrapped__", None), True)]
        names, assigned = _names_in(function.__code__)
        self.names |= names
        self.assigned |= assigned
        variables |= {
            name: function.__globals__[name] for name in sorted(names & function.__globals__.keys())
        }
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        read = [value for name, value in variables.items() if name not in self.assigned]
        return [(value, True) for value in read + defaults]

    def _named(self, attributes: Any) -> list[_Part]:
        return [(attributes[name], True) for name in sorted((self.names - self.assigned) & attributes.keys())]

    def _is_callers(self, value: object) -> bool:
        """Whether a function, class or module is in the package of the function, or else in none that is installed."""
        package = _package(value)
        if package == _OUR_PACKAGE or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or "-packages" not in file


def _package(value: object) -> str:
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__")  # a wrapper's `__module__` is that of what it wraps
    else:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals and attributes that `code` and its inner functions name, and the names that they assign to."""
    names = set(code.co_names)
    assigned = set()
    for instruction in dis.get_instructions(code):
        is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        if is_nonlocal or instruction.opname in ("STORE_ATTR", "STORE_GLOBAL"):
            assigned.add(instruction.argval)
        elif instruction.opname == "STORE_SUBSCR":
            assigned.add(_ANY_ENTRY)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_names, inner_assigned = _names_in(inner)
            names |= inner_names
            assigned |= inner_assigned
    return frozenset(names), frozenset(assigned)
