"""Reads safetensors files onto devices, one device's share of one weight at a time."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from static_dist._base import optional
from static_dist._hub import COMPILED_PREFIX
from static_dist.models._config import USE_PYTORCH, read_json

MODEL_AXIS = "model"

# A loop over stacked layers copies each matrix before it multiplies by it on the CPU, which costs about as much
# as the product does for ten beams. So from this size on, each layer's matrix is an array of its own there.
_UNSTACKED_ELEMENTS = 2**16
_FLOATS = ("F64", "F32", "F16", "BF16")
_COMPARED_ROWS = 4096

Share = tuple[slice, ...]
_T = TypeVar("_T")
_Placed = jax.Array | jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Weight:
    """Where a weight is stored, and how it lies on a mesh."""

    name: str  # in the files; "{}" stands for the layer's number
    shape: tuple[int, ...]  # of one layer
    split: int | None = None  # the axis to split over the mesh's model axis, if that divides it
    layers: int | None = None  # None for a weight outside the layers
    pad: bool = False  # zeros make the split axis divide

    @property
    def names(self) -> list[str]:
        return [self.name] if self.layers is None else [self.name.format(n) for n in range(self.layers)]

    @property
    def parts(self) -> tuple["Weight", ...]:
        return (self,)


@dataclasses.dataclass(frozen=True)
class Joined:
    """Matrices that multiply the same input, held as one so that they take one product.

    Its shape is [shares, outputs, inputs], and each device on the model axis has its rows of every part.
    """

    parts: tuple[Weight, ...]


@dataclasses.dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, index: Share = (slice(None),)) -> np.ndarray:
        # Closing the file each time lets go of its mapped pages.
        with _open(self.path) as file:
            return file.get_slice(self.name)[index]


def stored_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    tensors = {}
    for path in paths:
        with _open(path) as file:
            for name in file.keys():  # noqa: SIM118 (the file is no mapping)
                tensor = file.get_slice(name)
                stored = StoredTensor(path, name, tuple(tensor.get_shape()), tensor.get_dtype())
                tensors[re.sub(COMPILED_PREFIX, "", name)] = stored
    return tensors


class WeightFiles:
    """The tensors of one safetensors file, or of the several that an index lists.

    With `text_part`, they are those of the language model within one that also reads images.
    """

    def __init__(self, folder: Path, *, text_part: bool):
        self.folder = folder
        self._text_part = text_part
        self._tensors = self._renamed(stored_tensors(_weight_paths(folder)))

    def _renamed(self, by_name: dict[str, _T]) -> dict[str, _T]:
        if not self._text_part:
            return by_name
        return {
            name.replace("language_model.", ""): value
            for name, value in by_name.items()
            if not name.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def first(self, *names: str) -> str:
        """The name under which a tied weight was saved."""
        return next((name for name in names if name in self), names[0])

    def differs(self, name: str, other: str) -> bool:
        """Whether `name` is stored and is no copy of `other`. transformers then unties them, whatever the config."""
        if name == other or name not in self:
            return False
        if other not in self or self._tensors[name].shape != self._tensors[other].shape:
            return True
        rows = self._tensors[name].shape[0]
        blocks = ((slice(at, min(at + _COMPARED_ROWS, rows)),) for at in range(0, rows, _COMPARED_ROWS))
        return any(not np.array_equal(self.read(name, block), self.read(other, block)) for block in blocks)

    def read(self, name: str, index: Share) -> np.ndarray:
        return self._tensors[name].read(index)

    def check(self, weights: Iterable[Weight | Joined], *, ignored: tuple[str, ...]) -> None:
        """The files must hold these weights, and no others but those whose names end as one of `ignored`."""
        shapes = {name: part.shape for weight in weights for part in weight.parts for name in part.names}
        for name in self._tensors:
            if "lora_" in name:
                raise ValueError(
                    f"{self.folder} holds an adapter that is not merged into its model ({name}); "
                    f"save the result of PEFT's merge_and_unload() in a new folder, or {USE_PYTORCH}"
                )
        for name, shape in shapes.items():
            if name not in self:
                raise ValueError(f"{self.folder} lacks the weight {name}, which its config.json calls for")
            stored = self._tensors[name]
            if stored.dtype not in _FLOATS:
                raise ValueError(
                    f"{name} in {stored.path} has the type {stored.dtype}, and the JAX models read only "
                    f"{', '.join(_FLOATS)}; {USE_PYTORCH}"
                )
            if stored.shape != shape:
                raise ValueError(
                    f"{name} in {stored.path} has the shape {list(stored.shape)}, but config.json calls for "
                    f"{list(shape)}; save the model and its config together"
                )
        for name in self._tensors:
            if name not in shapes and not name.endswith(ignored):
                raise ValueError(
                    f"{self.folder} has the weight {name}, which the JAX models would not use; {USE_PYTORCH}"
                )


@dataclasses.dataclass(frozen=True)
class _Source:
    """One layer's array for the devices: its shape, how it is split, and how to read a share of it."""

    shape: list[int]
    spec: list[str | None]
    read: Callable[[int, Share], np.ndarray]  # from the layer's number and the share


def load_weight(
    files: WeightFiles, weight: Weight | Joined, *, mesh: Mesh | None, dtype: np.dtype, shapes_only: bool
) -> _Placed | tuple[_Placed, ...]:
    """The layers' weights come stacked along a new first axis, or as a tuple if they are large and on the CPU."""
    shares = 1 if mesh is None else mesh.shape.get(MODEL_AXIS, 1)
    if isinstance(weight, Joined):
        source = _joined_source(files, weight, shares, dtype)
    else:
        source = _plain_source(files, weight, shares, dtype)

    def place(read: Callable[[Share], np.ndarray], shape: list[int], spec: list[str | None]) -> _Placed:
        if not shapes_only:
            return _on_devices(read, shape, spec, mesh)
        sharding = None if mesh is None else NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def one_layer(layer: int) -> _Placed:
        return place(functools.partial(source.read, layer), source.shape, source.spec)

    def stacked_share(index: Share) -> np.ndarray:
        values = np.empty([axis.stop - axis.start for axis in index], dtype)
        for layer in range(len(values)):
            values[layer] = source.read(layer, index[1:])
        return values

    layers = weight.parts[0].layers
    if layers is None:
        return one_layer(0)
    platform = jax.default_backend() if mesh is None else mesh.devices.flat[0].platform
    if platform == "cpu" and len(source.shape) > 1 and math.prod(source.shape) >= _UNSTACKED_ELEMENTS:
        return tuple(one_layer(layer) for layer in range(layers))
    return place(stacked_share, [layers, *source.shape], [None, *source.spec])


def _plain_source(files: WeightFiles, weight: Weight, shares: int, dtype: np.dtype) -> _Source:
    shape = list(weight.shape)
    spec: list[str | None] = [None] * len(shape)
    if weight.split is not None and shares > 1 and (weight.pad or shape[weight.split] % shares == 0):
        shape[weight.split] += -shape[weight.split] % shares
        spec[weight.split] = MODEL_AXIS

    def read(layer: int, index: Share) -> np.ndarray:
        stored = tuple(slice(*axis.indices(size)) for axis, size in zip(index, weight.shape, strict=True))
        values = np.zeros([axis.stop - axis.start for axis in index], dtype)
        if all(axis.start < axis.stop for axis in stored):  # or the share is all padding
            unpadded = tuple(slice(axis.stop - axis.start) for axis in stored)
            values[unpadded] = files.read(weight.names[layer], stored)
        return values

    return _Source(shape, spec, read)


def _joined_source(files: WeightFiles, joined: Joined, shares: int, dtype: np.dtype) -> _Source:
    if any(part.shape[0] % shares for part in joined.parts):
        shares = 1

    def read(layer: int, index: Share) -> np.ndarray:
        share = index[0].start
        blocks = []
        for part in joined.parts:
            rows = part.shape[0] // shares
            blocks.append(
                files.read(part.names[layer], (slice(share * rows, (share + 1) * rows),)).astype(dtype)
            )
        return np.concatenate(blocks)[None]

    shape = [shares, sum(part.shape[0] for part in joined.parts) // shares, joined.parts[0].shape[1]]
    return _Source(shape, [MODEL_AXIS if shares > 1 else None, None, None], read)


def _on_devices(
    read: Callable[[Share], np.ndarray], shape: list[int], spec: list[str | None], mesh: Mesh | None
) -> jax.Array:
    """Reads each share that this process needs once, and hands it to its devices before it reads the next."""
    if mesh is None:
        return jax.device_put(read(tuple(slice(0, size) for size in shape))).block_until_ready()
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    holders = collections.defaultdict(list)
    for device, index in sharding.addressable_devices_indices_map(tuple(shape)).items():
        assert index is not None
        holders[tuple(axis.indices(size) for axis, size in zip(index, shape, strict=True))].append(device)
    arrays = []
    for bounds, devices in holders.items():
        values = read(tuple(slice(*axis) for axis in bounds))
        arrays += jax.block_until_ready([jax.device_put(values, device) for device in devices])
    return jax.make_array_from_single_device_arrays(tuple(shape), sharding, arrays)


def _weight_paths(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise ValueError(
            f"{folder} has no model.safetensors, and the JAX models read no other format, such as "
            f"pytorch_model.bin; save it again with transformers' save_pretrained, or {USE_PYTORCH}"
        )
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not all(
        isinstance(f, str) and Path(f).name == f for f in files.values()
    ):
        raise ValueError(f"weight_map in {index} must give each weight the name of a file in that folder")
    return [folder / name for name in sorted(set(files.values()))]


def _open(path: Path) -> Any:
    safetensors = optional("safetensors", "models")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(f"cannot read {path}: {error}; copy or download it again") from None
