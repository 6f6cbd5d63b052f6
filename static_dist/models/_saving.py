"""Writes weights back under the names, and in the shapes, that transformers gives them."""

import filecmp
import json
import shutil
from pathlib import Path

import jax
import numpy as np

from static_dist._base import optional
from static_dist._hub import SMALL_FILES, read_settings
from static_dist.models._layers import Params
from static_dist.models._weights import Joined, Weight

_DTYPE_KEYS = ("dtype", "torch_dtype")  # as transformers 5 and 4 write it


def save_checkpoint(params: Params, folder: Path, *, like: Params, weights: Params, source: Path) -> None:
    """`like` was loaded from the folder `source`, and `weights` says where each of its arrays was stored."""
    _check_params(params, like)
    _check_folder(folder, source)
    tensors: dict[str, np.ndarray] = {}
    jax.tree.map(lambda weight, values: tensors.update(_as_stored(weight, values)), weights, params)
    folder.mkdir(parents=True, exist_ok=True)
    for name in SMALL_FILES:
        if (source / name).exists() and not (folder / name).exists():
            shutil.copyfile(source / name, folder / name)
    widest = max((tensor.dtype for tensor in tensors.values()), key=lambda dtype: dtype.itemsize)
    _write_dtype(folder / "config.json", widest)
    unfinished = folder / "model.safetensors.partial"
    optional("safetensors.numpy", "models").save_file(tensors, unfinished, metadata={"format": "pt"})
    shutil.copymode(folder / "config.json", unfinished)  # safetensors lets only the owner read it
    unfinished.replace(folder / "model.safetensors")


def _check_params(params: Params, like: Params) -> None:
    if jax.tree.map(np.shape, params) != jax.tree.map(np.shape, like):
        raise ValueError("params must have the structure and the shapes of this checkpoint's own params")
    if not all(getattr(weight, "is_fully_addressable", True) for weight in jax.tree.leaves(params)):
        raise ValueError(
            "params lie on the devices of several processes; gather them with "
            "multihost_utils.process_allgather(params, tiled=True), and save them in one process"
        )


def _check_folder(folder: Path, source: Path) -> None:
    """Only weights that were saved for the same settings and tokenizer may be replaced."""
    present = [name for name in SMALL_FILES if (folder / name).exists()]
    same = [name for name in present if _is_same(source / name, folder / name)]
    has_unknown_weights = "config.json" not in present and any(folder.glob("*.safetensors"))
    if same != present or has_unknown_weights:
        raise ValueError(f"{folder} holds files of another checkpoint than {source}; save to a new folder")


def _is_same(original: Path, copy: Path) -> bool:
    if original.name != "config.json":
        return original.exists() and filecmp.cmp(original, copy, shallow=False)
    no_type = dict.fromkeys(_DTYPE_KEYS)
    return read_settings(original) | no_type == read_settings(copy) | no_type


def _write_dtype(path: Path, dtype: np.dtype) -> None:
    """transformers rounds the weights to the type that config.json names."""
    config = read_settings(path)
    named = {key: dtype.name for key in _DTYPE_KEYS if key in config}
    if config | named != config:
        unfinished = path.with_suffix(".partial")
        unfinished.write_text(json.dumps(config | named, indent=2) + "\n")
        unfinished.replace(path)


def _as_stored(weight: Weight | Joined, values: jax.Array | tuple[jax.Array, ...]) -> dict[str, np.ndarray]:
    """The inverse of `load_weight`."""
    on_host = jax.device_get(values)
    layers = [on_host] if weight.parts[0].layers is None else on_host
    tensors = {}
    for number, layer in enumerate(layers):
        if isinstance(weight, Joined):
            ends = np.cumsum([part.shape[0] // len(layer) for part in weight.parts])
            blocks = [np.concatenate(by_share) for by_share in np.split(layer, ends[:-1], axis=1)]
        else:
            blocks = [layer[tuple(slice(size) for size in weight.shape)]]  # less the padding
        for part, block in zip(weight.parts, blocks, strict=True):
            tensors[part.names[number]] = np.ascontiguousarray(block)
    return tensors
