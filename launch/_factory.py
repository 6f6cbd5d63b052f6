"""Loads the model that `--model=module:factory` names."""

import importlib
import os
import sys

from jax.sharding import Mesh

from static_dist._constraint import Constraint
from static_dist._index import Index
from static_dist._search import Model


def load_model(name: str, index: Index | Constraint, mesh: Mesh) -> Model:
    module_name, _, attribute = name.partition(":")
    if not attribute or not all(part.isidentifier() for part in module_name.split(".")):
        raise ValueError(f"--model must look like module:factory, not {name!r}")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise ValueError(f"--model={name}: {error}") from None
    if not callable(factory := getattr(module, attribute, None)):
        raise ValueError(f"--model={name}: the module has no function {attribute!r}")
    if not isinstance(model := factory(index, mesh), Model):
        raise ValueError(f"--model={name} must return a static_dist.launch.Model, not {type(model).__name__}")
    return model
