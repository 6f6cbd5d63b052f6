"""A LoRA adapter of PEFT, merged into its model's weights as they are read."""

import dataclasses
import math
import re
from pathlib import Path

import numpy as np

from static_dist.models._config import USE_PYTORCH, Config, read_json
from static_dist.models._weights import Share, StoredTensor, WeightFiles, stored_tensors

# The settings that are implemented, or that matter only in training. Any other must be off.
_KNOWN_SETTINGS = (
    *("peft_type", "task_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "modules_to_save"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
)
_PLAIN_STARTS = (
    True,
    False,
    "gaussian",
    "eva",
    "orthogonal",
)  # the others change the base model's weights too
_EMBEDDING = "model.embed_tokens.weight"
_OUTPUT_LAYER = "lm_head.weight"
_WRAPPER = re.compile(r"\.(base_layer|modules_to_save)\.")
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?([AB])(?:\.weight)?")


@dataclasses.dataclass(frozen=True)
class _Change:
    """What is added to a matrix: `left @ right`."""

    left: np.ndarray
    right: np.ndarray


class Adapter:
    """Its weights, by the names of the model's.

    Attributes:
      changes: the low-rank ones.
      replacements: whole weights, such as embeddings with rows for added tokens.
    """

    def __init__(self, folder: Path):
        self.folder = folder
        self._config = _read_settings(folder)
        if not (file := folder / "adapter_model.safetensors").exists():
            raise ValueError(
                f"{folder} has no {file.name}, and the JAX models read no other format; {USE_PYTORCH}"
            )
        tensors = {
            name.removeprefix("base_model.model."): each for name, each in stored_tensors([file]).items()
        }
        self.changes: dict[str, _Change] = {}
        self.replacements: dict[str, StoredTensor] = {}
        for name, stored in tensors.items():
            if ".original_module." in name:  # what a trained copy took the place of
                continue
            factor = _FACTOR.fullmatch(name)
            if factor is None or re.sub(r"_[AB]\b", "_B" if factor[3] == "A" else "_A", name) not in tensors:
                self.replacements[_WRAPPER.sub(".", name)] = stored
            elif factor[3] == "A":
                down = stored.read().astype(np.float32)
                up = tensors[re.sub(r"_A\b", "_B", name)].read().astype(np.float32)
                up *= self._scale(factor[1], rank=len(down))
                self.changes[f"{factor[1]}.weight"] = (
                    _Change(down.T, up.T) if factor[2] else _Change(up, down)
                )

    @property
    def vocab_size(self) -> int | None:
        """None if it leaves the model's as it is."""
        tables = (
            each
            for name, each in self.replacements.items()
            if name.endswith(("embed_tokens.weight", _OUTPUT_LAYER))
        )
        return next((table.shape[0] for table in tables), None)

    def trains_a_copy(self, name: str) -> bool:
        """Whether PEFT gave this weight's module a copy of its own, so that a weight tied to it stays as it was."""
        return name.removesuffix(".weight").endswith(tuple(self._config.get("modules_to_save", ())))

    def _scale(self, module: str, rank: int) -> float:
        patterns = self._config.get("alpha_pattern", {})
        matching = (
            alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        alpha = next(matching, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)


class AdaptedFiles(WeightFiles):
    """A model's weights, with an adapter's. `tied` says whether its output layer is its embedding."""

    def __init__(self, folder: Path, adapter: Adapter, *, tied: bool, text_part: bool):
        super().__init__(folder, text_part=text_part)
        self._changes: dict[str, _Change] = {}
        changes = self._renamed(adapter.changes)
        replacements = self._renamed(adapter.replacements)
        touched = [*changes, *replacements]
        embedding = self.first(_EMBEDDING, _OUTPUT_LAYER)
        if "shared.weight" in self:
            if tables := [name for name in touched if re.search("embed_tokens|lm_head|shared", name)]:
                raise ValueError(
                    f"the adapter {adapter.folder} changes {tables[0]}, which the JAX models do not implement for T5; "
                    + USE_PYTORCH
                )
        elif tied and embedding in self and not self.differs(_OUTPUT_LAYER, embedding):
            # Both names get the shared table. A low-rank change, or a trained copy, then unties them.
            table = self._tensors[embedding]
            for name in (_EMBEDDING, _OUTPUT_LAYER):
                if name in replacements and not adapter.trains_a_copy(name):
                    table = replacements[name]
            self._tensors |= {_EMBEDDING: table, _OUTPUT_LAYER: table}
        if unknown := [name for name in touched if name not in self]:
            raise ValueError(
                f"the adapter {adapter.folder} has weights for {unknown[0]}, which {folder} lacks; {USE_PYTORCH}"
            )
        self._tensors |= replacements
        if len({self._tensors[name].shape for name in (_EMBEDDING, _OUTPUT_LAYER) if name in self}) > 1:
            raise ValueError(
                f"the adapter {adapter.folder} adds tokens, but lacks their embeddings or their rows of the output "
                "layer; train it with both layers in modules_to_save"
            )
        for name, change in changes.items():
            if (len(change.left), change.right.shape[1]) != self._tensors[name].shape:
                raise ValueError(f"the adapter {adapter.folder} does not fit the shape of {name} in {folder}")
        self._changes = changes

    def read(self, name: str, index: Share) -> np.ndarray:
        values = super().read(name, index)
        if name not in self._changes:
            return values
        change = self._changes[name]
        rows, columns, *_ = (*index, slice(None))
        return values.astype(np.float32) + change.left[rows] @ change.right[:, columns]


def _read_settings(folder: Path) -> Config:
    config = read_json(folder / "adapter_config.json")
    config.choice("peft_type", ["LORA"])
    for key, value in config.values.items():
        if value and key not in _KNOWN_SETTINGS:
            raise config.unsupported(key)
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise config.unsupported("init_lora_weights")
    return config
