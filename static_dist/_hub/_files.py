"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from static_dist._base import optional

PathName = str | os.PathLike[str]

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
)
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
SMALL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json"),
    *VOCABULARY_FILES,
    *TOKENIZER_SETTINGS,
    *("merges.txt", "chat_template.json"),
)
COMPILED_PREFIX = r"_orig_mod\."  # what `torch.compile` puts into the names of the weights that it wraps
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-*.bin")
_EMBEDDER_FILES = ("modules.json", "*sentence*.json", "vocab.txt", "[0-9]_*/*.json", "[0-9]_*/*.safetensors")
_BLOCK_BYTES = 2**22


def local_folder(name: PathName, *, weights: bool = False, pickles: bool = False) -> Path:
    """The folder `name`, or the hub's copy of that model: its settings and tokenizer, and perhaps its weights.

    A name on the hub may end in `@` and a branch, a tag or a commit. With `pickles`, weights in PyTorch's own format
    are fetched if there are no others.
    """
    if not isinstance(name, str | os.PathLike) or not os.fspath(name):
        raise ValueError(f"a checkpoint is a folder or a name on the Hugging Face hub, not {name!r:.80}")
    path = Path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"the checkpoint {name} is a file; give the folder that holds config.json")
    if not is_hub_name(name):
        raise ValueError(f"there is no checkpoint folder at {name}")
    if not weights:
        return _small_files(str(name))
    folder = _download(str(name), [*SMALL_FILES, *_SAFETENSORS, "adapter_model.safetensors"], show_bar=True)
    if pickles and not any(folder.glob("*.safetensors")):
        _download(str(name), [*_PICKLES, "adapter_model.bin"], show_bar=True)
    return folder


def embedder_files(name: str) -> tuple[str, Path, str]:
    """For a model of sentence-transformers: its name with its commit, its folder, and a digest of its files."""
    folder = local_folder(name, weights=True)
    if is_hub_name(name):
        _download(name, _EMBEDDER_FILES, show_bar=False)
        name = "@".join(hub_commit(name))
    # Not `model_files`: other programs may put more of the hub's files into its folder.
    weights = _SAFETENSORS if any(folder.glob("*.safetensors")) else _PICKLES
    patterns = (*SMALL_FILES, *weights, *_EMBEDDER_FILES)
    return name, folder, digest_files(sorted({path for pattern in patterns for path in folder.glob(pattern)}))


def is_hub_name(name: PathName) -> bool:
    is_path = not isinstance(name, str) or name.startswith(("/", ".", "~")) or name.endswith(".json")
    return not is_path and not Path(name).exists()


@functools.cache
def hub_commit(name: str) -> tuple[str, str]:
    """The repository, and the commit that this process takes all of its files from.

    It is the commit from which the hub serves a file. A mirror's description of the model may name another, which
    the mirror does not hold.
    """
    hub = optional("huggingface_hub", "text")
    repository, at, revision = name.partition("@")
    if at and not revision:
        raise ValueError(f"{name!r} needs a branch, a tag or a commit after the @")
    absent = []
    with _hub_errors(name):
        for file in ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json"):
            try:
                return repository, Path(
                    hub.hf_hub_download(repository, file, revision=revision or None)
                ).parent.name
            except hub.errors.EntryNotFoundError as error:
                absent.append(error)
        raise absent[0]


@functools.cache
def _small_files(name: str) -> Path:
    return _download(name, SMALL_FILES, show_bar=False)


def forget_commits() -> None:
    hub_commit.cache_clear()
    _small_files.cache_clear()


def _download(name: str, patterns: Sequence[str], *, show_bar: bool) -> Path:
    class Bar(tqdm):
        """The hub draws its bars even for files that it has. Only weights get one, and only on a terminal."""

        def __init__(self, *arguments: Any, **options: Any):
            options.pop("name", None)  # some versions of the hub pass this, for their own bars
            options.update(disable=None if show_bar else True, leave=False)
            super().__init__(*arguments, **options)

    repository, commit = hub_commit(name)
    download = optional("huggingface_hub", "text").snapshot_download
    with _hub_errors(name):
        return Path(download(repository, revision=commit, allow_patterns=list(patterns), tqdm_class=Bar))


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    errors = optional("huggingface_hub.errors", "text")
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError:
        raise ValueError(
            f"the model {name!r} is gated: ask for access on its page of the Hugging Face hub, and {log_in}"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ValueError(
            f"{name!r} is no folder, and the hub does not give it: check the name, or if the model is private, {log_in}"
        ) from None
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{name!r} is no folder, and the hub does not give it: {cause}") from None


def read_settings(path: Path) -> dict[str, Any]:
    """The contents of a JSON file, or nothing if there is no such file."""
    try:
        settings = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not a JSON object: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} is not a JSON object, but a {type(settings).__name__}")
    return settings


def adapter_base(folder: Path) -> str | None:
    """If the folder holds an adapter of PEFT, the name of the model that it was made for, with its revision."""
    path = folder / "adapter_config.json"
    if not path.is_file():
        return None
    if any((folder / name).exists() for name in (*_SAFETENSORS, *_PICKLES)):  # the model lies beside it
        return str(folder)
    settings = read_settings(path)
    name = settings.get("base_model_name_or_path")
    if not name or not isinstance(name, str) or not (is_hub_name(name) or Path(name).is_dir()):
        raise ValueError(
            f"the adapter's base model, {name!r}, is not on this machine; "
            f"set base_model_name_or_path in {path} to its folder, or to its name on the hub"
        )
    is_pinned = settings.get("revision") and is_hub_name(name) and "@" not in name
    return f"{name}@{settings['revision']}" if is_pinned else name


def checkpoint_folders(
    name: PathName, *, weights: bool = False, pickles: bool = False
) -> tuple[Path, Path | None]:
    """The folder of the model, and that of an adapter for it if `name` is one. The options are `local_folder`'s."""
    folder = local_folder(name, weights=weights, pickles=pickles)
    base = adapter_base(folder)
    return (folder, None) if base is None else (local_folder(base, weights=weights, pickles=pickles), folder)


def model_files(folder: Path) -> list[Path]:
    """A checkpoint's settings, tokenizer and weights."""
    patterns = (*SMALL_FILES, "*.safetensors", "*.index.json", "pytorch_model*.bin", "adapter_model.bin")
    return sorted({path for pattern in patterns for path in folder.glob(pattern)})


def fingerprint(folder: Path) -> str:
    """A short text that changes with any of `model_files`, but not with the folder's path."""
    return digest_files(model_files(folder))


def digest_files(paths: Sequence[Path]) -> str:
    """Every byte counts, since tuning may change only a few rows. CRC-32 keeps that as fast as reading the files."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path.name))
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(zlib.crc32(block).to_bytes(4))
    return digest.hexdigest()[:32]
