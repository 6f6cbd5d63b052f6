"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import hashlib
import os
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from static_dist._base import optional

SMALL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
)
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_BLOCK_BYTES = 2**22


def local_folder(name: str | os.PathLike[str], *, weights: bool = False) -> Path:
    """The folder `name`, or the hub's copy of that model: its settings and tokenizer, and perhaps its weights."""
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"a checkpoint is a folder or a name on the Hugging Face hub, not {name!r:.80}")
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"the checkpoint {name} is a file; give the folder that holds config.json")
    if not isinstance(name, str) or path.is_absolute() or name.startswith((".", "~")):
        raise ValueError(f"there is no checkpoint folder at {name}")
    hub = optional("huggingface_hub", "models")
    wanted = [*SMALL_FILES, *_WEIGHT_FILES] if weights else list(SMALL_FILES)

    class Bar(tqdm):
        """The hub draws its bars even for files that it has. Only weights get one, and only on a terminal."""

        def __init__(self, *arguments: Any, **options: Any):
            options.pop("name", None)  # some versions of the hub pass this, for their own bars
            options.update(disable=None if weights else True, leave=False)
            super().__init__(*arguments, **options)

    try:
        commit = _commit_of_settings(hub, name)
        return Path(hub.snapshot_download(name, revision=commit, allow_patterns=wanted, tqdm_class=Bar))
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).partition("\n")[0]
        raise ValueError(
            f"the checkpoint {name!r} is no folder, and the hub does not give it: {cause}"
        ) from None


def _commit_of_settings(hub: ModuleType, name: str) -> str:
    """The commit from which the hub serves a model's settings, or an adapter's.

    transformers loads that commit. A mirror's description of the model may name another, which it does not hold.
    """
    try:
        settings = hub.hf_hub_download(name, "config.json")
    except hub.errors.EntryNotFoundError as no_config:
        try:
            settings = hub.hf_hub_download(name, "adapter_config.json")
        except hub.errors.EntryNotFoundError:
            raise no_config from None
    return Path(settings).parent.name


def fingerprint(folder: Path) -> str:
    """A short text that changes with the checkpoint's settings, tokenizer or weights, but not with its path.

    Every byte counts, since tuning may change only a few rows. CRC-32 keeps that as fast as reading the files.
    """
    patterns = (*SMALL_FILES, "*.safetensors", "*.index.json", "pytorch_model*.bin", "adapter_model.bin")
    digest = hashlib.sha256()
    for path in sorted({path for pattern in patterns for path in folder.glob(pattern)}):
        digest.update(os.fsencode(path.name))
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(zlib.crc32(block).to_bytes(4))
    return digest.hexdigest()[:32]
