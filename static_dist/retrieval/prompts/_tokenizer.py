"""The model's tokenizer, as it reads prompts."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from static_dist._base import optional
from static_dist.retrieval._request_values import Message
from static_dist.retrieval.prompts._chat import ChatTemplate

if TYPE_CHECKING:
    import tokenizers


class PromptTokenizer:
    """Reads the name of a special token as that token, as transformers does. A catalog's tokenizer does not."""

    def __init__(self, path: Path):
        self.path = path  # of tokenizer.json

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            return self._library.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer cannot read {text!r:.60}: {error}") from None

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The template writes any special tokens itself."""
        return self.encode(self._chat.render(messages), add_special_tokens=False)

    @functools.cached_property
    def added_names(self) -> dict[int, str]:
        """The tokens that were added to the trained vocabulary. Each is read as itself wherever it stands."""
        return {token: added.content for token, added in self._library.get_added_tokens_decoder().items()}

    @functools.cached_property
    def surrounding_tokens(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before every text, and those that go after it."""
        found = self._library.encode(self._library.id_to_token(0))
        own = [place for place, sequence in enumerate(found.sequence_ids) if sequence is not None]
        return found.ids[: own[0]], found.ids[own[-1] + 1 :]

    @functools.cached_property
    def _library(self) -> "tokenizers.Tokenizer":
        library = optional("tokenizers", "text").Tokenizer.from_file(str(self.path))
        library.no_padding()
        library.no_truncation()
        library.encode_special_tokens = bool(self._settings.get("split_special_tokens"))
        return library

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        settings = _read_json(self.path.with_name("tokenizer_config.json"))
        if "added_tokens_decoder" in settings:
            return settings
        return settings | _read_json(self.path.with_name("special_tokens_map.json"))  # an older layout

    @functools.cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.path.parent, self._settings)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def require_tokenizer(tokenizer: PromptTokenizer | None, user: str) -> PromptTokenizer:
    if tokenizer is None:
        raise ValueError(
            f"{user} needs a tokenizer: give a checkpoint that has a tokenizer.json, or set tokenizer"
        )
    return tokenizer


def encode_setting(tokenizer: PromptTokenizer | None, name: str, text: str) -> list[int]:
    """The tokens of a setting, such as a prefix, that stands beside other tokens."""
    return require_tokenizer(tokenizer, name).encode(text, add_special_tokens=False) if text else []
