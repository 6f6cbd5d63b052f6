"""A checkpoint's `config.json`, with checked values and the refusal of what is not implemented."""

import dataclasses
import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

from static_dist._base import check_integer

USE_PYTORCH = "run it with PyTorch: --backend=torch, or static_dist.hf from Python"
MAX_LAYERS = 4096


@dataclasses.dataclass(frozen=True)
class Config:
    """Settings from one JSON file. A setting that is null counts as absent."""

    path: Path
    values: dict[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        return check_integer(f"{key} in {self.path}", self.get(key, default), least, most)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"{key} in {self.path} must be a positive number, not {value!r:.80}")
        return float(value)

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in choices:
            raise self.unsupported(key, f"they have {', '.join(choices)}")
        return value

    def unsupported(self, key: str, reason: str = "") -> ValueError:
        aside = f" ({reason})" if reason else ""
        return ValueError(
            f"{self.path} has {key}={self.get(key)!r:.80}, which the JAX models do not implement{aside}; "
            + USE_PYTORCH
        )


def read_json(path: Path) -> Config:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold a JSON object, not {type(values).__name__}")
    return Config(path, values)


def read_config(folder: Path) -> Config:
    """The checkpoint's settings, having refused those that no family of models implements."""
    if not (folder / "config.json").exists():
        raise ValueError(f"{folder} has no config.json; give the folder that save_pretrained wrote")
    config = read_json(folder / "config.json")
    for key in ("quantization_config", "per_layer_config", "pruned_heads"):
        if config.get(key):
            raise config.unsupported(key)
    if any(name.startswith("AutoModel") for name in config.get("auto_map", ())):
        raise config.unsupported("auto_map", "they run no code from a checkpoint")
    if not config.get("is_causal", True):
        raise config.unsupported("is_causal")
    return config


def text_config(config: Config) -> Config:
    """The settings of the language model, which Gemma 3's larger sizes keep beside those of a model for images."""
    if config.get("model_type") != "gemma3":
        return config
    own = {"model_type": "gemma3_text", "final_logit_softcapping": None}
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    return Config(config.path, config.get("text_config", {}) | own | tied)
