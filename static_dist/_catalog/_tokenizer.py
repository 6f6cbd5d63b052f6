"""A language model's tokenizer: text to tokens, tokens to text, and the token that ends a text."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from static_dist._base import check_end_token, check_integer, optional

if TYPE_CHECKING:
    import tokenizers

_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "</s>", "<eos>")
_SETTINGS_FILES = (
    *("tokenizer_config.json", "generation_config.json", "config.json"),
    *("chat_template.jinja", "special_tokens_map.json"),
)

# A byte-level vocabulary names a visible byte by its Latin-1 character, and the others by U+0100 onwards.
_VISIBLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_VISIBLE_BYTES)))
}
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


@dataclasses.dataclass(frozen=True, eq=False)
class Tokenizer:
    library: "tokenizers.Tokenizer"
    end_token: int
    other_end_tokens: tuple[int, ...] = ()  # the checkpoint stops at these too, so they are never text

    @functools.cached_property
    def vocabulary(self) -> Mapping[str, int]:
        """Each token's name and number, added tokens included."""
        return self.library.get_vocab(with_added_tokens=True)

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.vocabulary.values()) + 1

    @functools.cached_property
    def added_tokens(self) -> Mapping[str, int]:
        """The part of the vocabulary that was added to the trained one, special or not."""
        return {added.content: token for token, added in self.library.get_added_tokens_decoder().items()}

    @functools.cached_property
    def special_tokens(self) -> frozenset[int]:
        """The tokens that are not text. An added token such as `<think>` is text, unless it is marked special."""
        marked = [token for token, added in self.library.get_added_tokens_decoder().items() if added.special]
        return frozenset([*marked, self.end_token, *self.other_end_tokens])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [found.ids for found in self.library.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Iterable[int]) -> str:
        """The text of these tokens, as a grammar reads it. A special token is written as its name."""
        numbers = [int(token) for token in tokens]
        if not self.spells_bytes:
            return self.library.decode(numbers, skip_special_tokens=False)
        text = b"".join(map(self.spelling, numbers)).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    @property
    def spells_bytes(self) -> bool:
        """Whether a text is its tokens' bytes end to end. With WordPiece, for one, it is not."""
        return not self._decoders.keys().isdisjoint({"ByteLevel", "ByteFallback", "Metaspace"})

    @property
    def drops_first_space(self) -> bool:
        """Whether a space at the start only marks the first word, and is no part of the text, as with T5."""
        return "Metaspace" in self._decoders and self._decoders["Metaspace"]["prepend_scheme"] != "never"

    def spelling(self, token: int) -> bytes:
        """One token's bytes, if `spells_bytes`. A number that names no token has none."""
        name = self.library.id_to_token(token) or ""
        if "ByteLevel" in self._decoders:
            is_plain_text = self.library.model.id_to_token(token) is None or not _BYTE_OF.keys() >= set(name)
            return name.encode() if is_plain_text else bytes(_BYTE_OF[character] for character in name)
        if "ByteFallback" in self._decoders and (byte := _FALLBACK_BYTE.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return name.replace(self._space_mark, " ").encode()

    @functools.cached_property
    def _decoders(self) -> dict[str, dict[str, Any]]:
        """The settings of each step of the library's decoder, by the step's type."""
        if self.library.decoder is None:
            return {}
        decoder = json.loads(self.library.decoder.__getstate__())
        return {step["type"]: step for step in decoder.get("decoders", [decoder])}

    @functools.cached_property
    def _space_mark(self) -> str:
        if "Metaspace" in self._decoders:
            return self._decoders["Metaspace"]["replacement"]
        replace = self._decoders.get("Replace", {})
        return replace["pattern"].get("String", " ") if replace.get("content") == " " else " "


def find_tokenizer(source: str | os.PathLike[str]) -> Path:
    """The `tokenizer.json` of `source`: that file, its folder, or a model's name on the Hugging Face hub."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"tokenizer must be a model's name or a tokenizer.json, not {type(source).__name__}")
    path = Path(source, "tokenizer.json") if Path(source).is_dir() else Path(source)
    return path if path.is_file() else _download(str(source))


def load_tokenizer(source: str | os.PathLike[str], end_token: int | None) -> Tokenizer:
    """See `find_tokenizer`. By default, the files beside the tokenizer say which token ends a text."""
    path = find_tokenizer(source)
    files = [path, *map(path.with_name, _SETTINGS_FILES)]
    modified = tuple(file.stat().st_mtime_ns for file in files if file.is_file())
    return _read(path.absolute(), modified, check_end_token(end_token))


@functools.cache
def _download(name: str) -> Path:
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
    for file in _SETTINGS_FILES:
        try:
            hub.hf_hub_download(name, file)
        except hub.errors.EntryNotFoundError:
            continue
    return path


@functools.lru_cache(8)
def _read(path: Path, _modified: tuple[int, ...], end_token: int | None) -> Tokenizer:
    """`_modified` is only part of the cache's key, so that changed files are read again."""
    reader = optional("tokenizers", "text").Tokenizer
    try:
        library = reader.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer.json: {error}") from None
    library.no_padding()
    library.no_truncation()
    library.encode_special_tokens = True  # so a name that holds "</s>" stays text
    first, *others = _find_end_tokens(library, path) if end_token is None else [end_token]
    tokenizer = Tokenizer(library, end_token=first, other_end_tokens=tuple(others))
    check_integer("end_token", tokenizer.end_token, 0, tokenizer.vocab_size - 1)
    return tokenizer


def _find_end_tokens(library: "tokenizers.Tokenizer", path: Path) -> list[int]:
    """The tokens at which the checkpoint stops. The first is the one that ends our outputs."""
    named = _setting(path, "tokenizer_config.json", "eos_token")
    name = named.get("content") if isinstance(named, dict) else named
    own = library.token_to_id(name) if isinstance(name, str) else None
    listed = _listed_end_tokens(library, path, "generation_config.json")
    if not listed:
        listed = _listed_end_tokens(library, path, "config.json") if own is None else [own]
    if not listed:
        return [_guess_end_token(library, path)]
    # A chat model may end its turn with another token than its tokenizer's, as Gemma does.
    template = _chat_template(path)
    in_template = [token for token in listed if str(library.id_to_token(token)) in template]
    preferred = in_template[0] if len(in_template) == 1 else own
    return sorted(listed, key=lambda token: token != preferred)


def _listed_end_tokens(library: "tokenizers.Tokenizer", path: Path, file: str) -> list[int]:
    value = _setting(path, file, "eos_token_id")
    tokens = value if isinstance(value, list) else [value]
    known = set(library.get_vocab().values())
    return [token for token in tokens if isinstance(token, int) and token in known]


def _guess_end_token(library: "tokenizers.Tokenizer", path: Path) -> int:
    choices = {name: token for name in _END_NAMES if (token := library.token_to_id(name)) is not None}
    if len(choices) != 1:
        listed = " or ".join(f"{token} for {name}" for name, token in choices.items())
        raise ValueError(
            f"{path} does not say which token ends a text; set end_token{listed and ' to '}{listed}"
        )
    return next(iter(choices.values()))


def _chat_template(path: Path) -> str:
    file = path.with_name("chat_template.jinja")
    if file.is_file():
        return file.read_text(encoding="utf-8")
    return str(_setting(path, "tokenizer_config.json", "chat_template") or "")


def _setting(path: Path, file: str, key: str) -> object:
    """A value from a JSON file beside the tokenizer, or None."""
    beside = path.with_name(file)
    try:
        return json.loads(beside.read_bytes()).get(key) if beside.is_file() else None
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{beside} is not a JSON object: {error}") from None
