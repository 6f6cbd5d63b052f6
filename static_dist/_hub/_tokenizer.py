"""A model's tokenizer for catalogs and grammars: text to tokens and back, and the token that ends a text."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from static_dist._base import check_end_token, check_integer
from static_dist._hub._files import PathName, forget_commits
from static_dist._hub._prompts import (
    PromptTokenizer,
    forget_prompt_tokenizers,
    load_prompt_tokenizer,
    read_tokenizer_file,
)

if TYPE_CHECKING:
    import tokenizers

_END_NAMES = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "</s>", "<eos>")
# Shows the effect of a tokenizer's normalizer and pre-tokenizer, whose saved form varies with the library's version.
_PROBES = ("The QUICK  fox's 12345 fishes,\tok?", " Zu\u0308rich \ufb01n \xc9t\xe9 \u6771\u4eac <a_1>-x\n")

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

    def __post_init__(self) -> None:
        self.library.no_padding()
        self.library.no_truncation()
        self.library.encode_special_tokens = True  # so a name that holds "</s>" stays text

    def __reduce__(self) -> tuple[object, ...]:
        """The library's own pickle leaves out `encode_special_tokens`."""
        return Tokenizer, (self.library, self.end_token, self.other_end_tokens)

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


def load_tokenizer(source: PathName, end_token: int | None) -> Tokenizer:
    """`source` is as for `load_prompt_tokenizer`. By default, the checkpoint says which token ends a text."""
    return _for_text(load_prompt_tokenizer(source), check_end_token(end_token))


def matching_tokenizer(source: PathName, end_token: int | None, digest: str | None) -> Tokenizer | None:
    """The tokenizer at `source` that has this digest, if there is one.

    An index may have been built from the `tokenizer.json` alone, which transformers reads with changes of its own.
    Texts that are added to that index must be read as its others were.
    """
    tokenizer = load_tokenizer(source, end_token)
    if tokenizer_digest(tokenizer) == digest:
        return tokenizer
    file = load_prompt_tokenizer(source).file
    if not file.is_file():
        return None
    alone = _read_alone(file, tokenizer)
    return alone if tokenizer_digest(alone) == digest else None


def forget_files() -> None:
    """From now on, names on the hub are resolved anew and tokenizers are read anew. What is loaded stays as it is."""
    forget_commits()
    forget_prompt_tokenizers()
    for cached in (tokenizer_digest, _for_text, _read_alone):
        cached.cache_clear()


@functools.lru_cache(8)
def tokenizer_digest(tokenizer: Tokenizer) -> str:
    """The same for every copy of a tokenizer, however its file is laid out."""
    saved = json.loads(tokenizer.library.to_str())
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in saved["model"].get("merges", ())]
    vocabulary = sorted(tokenizer.vocabulary.items())
    try:
        probes = [tokenizer.library.encode(text, add_special_tokens=False).ids for text in _PROBES]
    except Exception:  # whole words with no unknown token; the library raises nothing narrower
        probes = []
    return hashlib.sha256(json.dumps([vocabulary, merges, probes]).encode()).hexdigest()


@functools.lru_cache(8)
def _for_text(prompts: PromptTokenizer, end_token: int | None) -> Tokenizer:
    library = prompts.copy_library()
    first, *others = _find_end_tokens(library, prompts) if end_token is None else [end_token]
    tokenizer = Tokenizer(library, end_token=first, other_end_tokens=tuple(others))
    check_integer("end_token", tokenizer.end_token, 0, tokenizer.vocab_size - 1)
    return tokenizer


@functools.lru_cache(8)
def _read_alone(file: Path, like: Tokenizer) -> Tokenizer:
    return dataclasses.replace(like, library=read_tokenizer_file(file))


def _find_end_tokens(library: "tokenizers.Tokenizer", prompts: PromptTokenizer) -> list[int]:
    """The tokens at which the checkpoint stops. The first is the one that ends our outputs."""
    own = prompts.end_token
    for_generation, of_model = prompts.stop_settings
    listed = _listed_end_tokens(library, for_generation)
    if not listed:
        listed = _listed_end_tokens(library, of_model) if own is None else [own]
    if not listed:
        return [_guess_end_token(library, prompts.file)]
    # A chat model may end its turn with another token than its tokenizer's, as Gemma does.
    in_template = [token for token in listed if str(library.id_to_token(token)) in prompts.chat_template]
    preferred = in_template[0] if len(in_template) == 1 else own
    return sorted(listed, key=lambda token: token != preferred)


def _listed_end_tokens(library: "tokenizers.Tokenizer", value: object) -> list[int]:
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
