"""A checkpoint's chat template, rendered with the names that transformers gives one, in Jinja's sandbox."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from static_dist._base import optional
from static_dist.retrieval._request_values import Message

# transformers' tag for the assistant's part, which matters only in training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


class ChatTemplate:
    def __init__(self, folder: Path, settings: Mapping[str, Any]):
        """`settings` are the tokenizer's, from the files in `folder`."""
        jinja2 = optional("jinja2", "models")
        environment = optional("jinja2.sandbox", "models").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(
            _special_tokens(settings),
            raise_exception=_refuse,
            strftime_now=lambda pattern: datetime.datetime.now().strftime(pattern),
        )
        try:
            self._template = environment.from_string(
                _GENERATION_TAG.sub(r"\1with\2", _find(folder, settings))
            )
        except jinja2.TemplateSyntaxError as error:
            raise ValueError(f"the chat template in {folder} is not valid Jinja: {error}") from None

    def render(self, messages: Sequence[Message]) -> str:
        """The chat, followed by what opens the assistant's turn."""
        try:
            return self._template.render(
                messages=messages, tools=None, documents=None, add_generation_prompt=True
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise ValueError(f"the chat template refuses these messages: {error}") from None


def _find(folder: Path, settings: Mapping[str, Any]) -> str:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise ValueError(f"messages need a chat template, and {folder} has none; give 'text' instead")
    return template


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """Such as `bos_token`. A file gives each as a string, or as a record with its `content`."""
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    texts = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
