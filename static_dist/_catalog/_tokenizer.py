"""A language model's tokenizer, and its end token."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from static_dist._base import check_end_token, check_integer, is_integer, optional

_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "</s>", "<eos>")


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    library: Any
    end_token: int

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.library.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [found.ids for found in self.library.encode_batch_fast(texts, add_special_tokens=False)]


def load_tokenizer(source: str | os.PathLike[str], end_token: int | None) -> Tokenizer:
    """`source` is a `tokenizer.json`, its folder, or the name of a model on the Hugging Face hub."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"tokenizer must be a model's name or a tokenizer.json, not {type(source).__name__}")
    path = Path(source, "tokenizer.json") if Path(source).is_dir() else Path(source)
    if not path.is_file():
        path = _downloaded(str(source))
    return _read(path.absolute(), path.stat().st_mtime_ns, check_end_token(end_token))


@functools.cache
def _downloaded(name: str) -> Path:
    if name.endswith(".json") or Path(name).exists() or Path(name).is_absolute():
        raise ValueError(f"there is no tokenizer at {name}")
    hub = optional("huggingface_hub", "text")
    try:
        path = Path(hub.hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).splitlines()[0]
        raise ValueError(
            f"the tokenizer {name!r} is no file, and the hub does not give it: {cause}"
        ) from None
    for other in ("tokenizer_config.json", "config.json"):
        try:
            hub.hf_hub_download(name, other)
        except hub.errors.EntryNotFoundError:
            continue
    return path


@functools.lru_cache(8)
def _read(path: Path, _version: int, end_token: int | None) -> Tokenizer:
    tokenizers = optional("tokenizers", "text")
    try:
        library = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer.json: {error}") from None
    library.no_padding()
    library.no_truncation()
    library.encode_special_tokens = True  # so a name that holds "</s>" stays text
    found = Tokenizer(library, _find_end_token(library, path) if end_token is None else end_token)
    check_integer("end_token", found.end_token, 0, found.vocab_size - 1)
    return found


def _find_end_token(library: Any, path: Path) -> int:
    def setting(file: str, key: str) -> Any:
        beside = path.with_name(file)
        return json.loads(beside.read_bytes()).get(key) if beside.is_file() else None

    named = setting("tokenizer_config.json", "eos_token")
    if (
        named
        and (token := library.token_to_id(named["content"] if isinstance(named, dict) else named)) is not None
    ):
        return token
    if is_integer(token := setting("config.json", "eos_token_id")):
        return token
    choices = {name: token for name in _END_NAMES if (token := library.token_to_id(name)) is not None}
    if len(choices) != 1:
        listed = " or ".join(f"{token} for {name}" for name, token in choices.items())
        raise ValueError(
            f"{path} does not say which token ends a text; set end_token{listed and ' to '}{listed}"
        )
    return next(iter(choices.values()))
