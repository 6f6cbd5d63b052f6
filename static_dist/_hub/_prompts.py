"""A model's tokenizer as it reads prompts: transformers' `AutoTokenizer`, or a bare `tokenizer.json` as it stands."""

import functools
import inspect
import logging
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from static_dist._base import optional
from static_dist._hub._files import (
    SMALL_FILES,
    TOKENIZER_SETTINGS,
    VOCABULARY_FILES,
    PathName,
    adapter_base,
    hub_commit,
    is_hub_name,
    local_folder,
    read_settings,
)

if TYPE_CHECKING:
    import tokenizers

_Message = Mapping[str, Any]
# The other arguments of `apply_chat_template` would replace the template, or change the form of the result.
TRAINED_FOR = "semantic_ids"  # the key under which `static-dist train` adds to a tokenizer's settings
_OPEN_ARGUMENTS = ("tools", "documents", "add_generation_prompt", "sanitize_control_tokens")
_LOADING = (
    threading.Lock()
)  # transformers imports its parts on demand, which fails if two threads do it at once


class PromptTokenizer:
    """Reads the name of a special token as that token, which a catalog's `Tokenizer` does not. Threads may share it.

    It can be given wherever a tokenizer's path can, and then stands for what was read, though the files have changed.

    Attributes:
      source: what `load_tokenizer` finds it by: a name on the hub, or an absolute path.
      file: its `tokenizer.json`, which need not exist if transformers reads the vocabulary from other files.
      is_bare: whether that file stands alone, with no settings for transformers beside it.
      end_token: the `eos_token` of those settings.
      chat_template: the template's text, or "".
      stop_settings: the `eos_token_id` of generation_config.json and of config.json.
      trained_for: if `static-dist train` wrote it, the `token_format` and `codebooks` of its index.
    """

    def __init__(self, source: str, file: Path):
        self.source = source
        self.file = file
        self.is_bare = _is_bare(file)
        self._auto = None if self.is_bare else _auto_tokenizer(source, file.parent)
        self._library = read_tokenizer_file(file) if self._auto is None else self._auto.backend_tokenizer
        self._library.no_padding()
        self._library.no_truncation()
        self._lock = threading.Lock()  # transformers changes its backend's settings within a call
        self.end_token: int | None = None if self._auto is None else self._auto.eos_token_id
        template = None if self._auto is None else self._auto.chat_template
        self.chat_template: str = (template.get("default") if isinstance(template, dict) else template) or ""
        self.stop_settings = [
            read_settings(file.with_name(name)).get("eos_token_id")
            for name in ("generation_config.json", "config.json")
        ]
        self.trained_for: Mapping[str, Any] = getattr(self._auto, "init_kwargs", {}).get(TRAINED_FOR, {})

    def __fspath__(self) -> str:
        return self.source

    def __str__(self) -> str:
        return self.source

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        try:
            with self._lock:
                if self._auto is None:
                    return self._library.encode(text, add_special_tokens=add_special_tokens).ids
                return self._auto.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer cannot read {text!r:.60}: {error}") from None

    def encode_chat(
        self,
        messages: Sequence[_Message],
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> list[int]:
        """The tokens of `apply_chat_template`, up to where the model writes.

        Args:
          messages: each `content` is a text, or a list of parts such as `{"type": "text", "text": "Next?"}`.
          template_kwargs: variables of the template, such as `enable_thinking`. They may also hold `tools`,
            `documents`, `add_generation_prompt` and `sanitize_control_tokens`, which mean what they do in transformers.
          continue_final_message: whether the model goes on with the last message, and does not begin a new one.
        """
        return self._apply_template(messages, template_kwargs, continue_final_message, tokenize=True)

    def write_chat(
        self,
        messages: Sequence[_Message],
        *,
        template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
    ) -> str:
        """The text that `encode_chat` reads, unless `sanitizes`."""
        return self._apply_template(messages, template_kwargs, continue_final_message, tokenize=False)

    def sanitizes(self, template_kwargs: Mapping[str, Any] | None) -> bool:
        """Whether `encode_chat` reads the control tokens in messages as ordinary text."""
        given = (template_kwargs or {}).get("sanitize_control_tokens")
        return bool(self._auto is not None and self._auto.sanitize_control_tokens if given is None else given)

    def _apply_template(
        self,
        messages: Sequence[_Message],
        template_kwargs: Mapping[str, Any] | None,
        continue_final_message: bool,
        *,
        tokenize: bool,
    ) -> Any:
        if self._auto is None or not self.chat_template:
            raise ValueError(
                f"messages need a chat template, and {self.source} has none; give 'text' instead"
            )
        apply = self._auto.apply_chat_template
        reserved = {*inspect.signature(apply).parameters, "self", "messages", "conversations"}
        if refused := sorted(reserved.difference(_OPEN_ARGUMENTS).intersection(template_kwargs or ())):
            raise ValueError(
                f"chat_template_kwargs holds the template's variables, and cannot set {refused[0]}"
            )
        options = {"add_generation_prompt": not continue_final_message, **(template_kwargs or {})}
        with self._lock:
            messages = self._as_the_template_reads(messages, options)
            try:
                return apply(
                    messages,
                    continue_final_message=bool(continue_final_message),
                    tokenize=tokenize,
                    return_dict=False,
                    tokenizer_kwargs={"verbose": False},
                    **options,
                )
            except optional("jinja2", "text").TemplateSyntaxError as error:
                raise ValueError(f"the chat template of {self.source} is not valid Jinja: {error}") from None
            except Exception as error:  # a template can fail in any way that Python can
                raise ValueError(f"the chat template refuses these messages: {error!s:.500}") from None

    def _as_the_template_reads(
        self, messages: Sequence[_Message], options: Mapping[str, Any]
    ) -> list[_Message]:
        """A template that knows only texts would drop a list of parts, or print its brackets. It gets their lines."""
        texts = {
            number: "\n".join(_part_text(part, number) for part in message["content"])
            for number, message in enumerate(messages)
            if isinstance(message.get("content"), list)
        }
        if not texts:
            return list(messages)

        def with_contents(contents: Mapping[int, object]) -> list[_Message]:
            return [
                {**message, "content": contents[number]} if number in contents else message
                for number, message in enumerate(messages)
            ]

        assert self._auto is not None
        marks = {number: f"part{number}mark" for number in texts}
        marked = with_contents({number: [{"type": "text", "text": mark}] for number, mark in marks.items()})
        as_text = {**options, "tokenize": False, "sanitize_control_tokens": False}
        try:
            written = self._auto.apply_chat_template(marked, **as_text)
        except Exception:  # if the cause is not the parts, it comes up again with the texts
            written = ""
        reads_parts = all(mark in written and repr(mark) not in written for mark in marks.values())
        return list(messages) if reads_parts else with_contents(texts)

    @functools.cached_property
    def added_names(self) -> dict[int, str]:
        """The tokens that were added to the trained vocabulary. Each is read as itself wherever it stands."""
        with self._lock:
            return {token: added.content for token, added in self._library.get_added_tokens_decoder().items()}

    @functools.cached_property
    def surrounding_tokens(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before every text, and those that go after it."""
        with self._lock:
            found = self._library.encode(self._library.id_to_token(0))
        own = [place for place, sequence in enumerate(found.sequence_ids) if sequence is not None]
        return found.ids[: own[0]], found.ids[own[-1] + 1 :]

    def copy_library(self) -> "tokenizers.Tokenizer":
        """The `tokenizers` library's form of it, for the caller to change."""
        with self._lock:
            return type(self._library).from_str(self._library.to_str())


def load_prompt_tokenizer(source: PathName) -> PromptTokenizer:
    """`source` is a `tokenizer.json`, a folder, or a model's name on the Hugging Face hub."""
    if isinstance(source, PromptTokenizer):
        return source
    source = _with_vocabulary(source)
    file = _find_file(source)
    files = [file, *map(file.with_name, SMALL_FILES)]
    modified = tuple(each.stat().st_mtime_ns for each in files if each.is_file())
    with _LOADING:
        return _read(str(source) if is_hub_name(source) else os.path.abspath(source), file, modified)


def forget_prompt_tokenizers() -> None:
    _read.cache_clear()


def checkpoint_tokenizer(checkpoint: PathName) -> PromptTokenizer | None:
    """The checkpoint's tokenizer, if it has one."""
    checkpoint = _with_vocabulary(checkpoint)
    return load_prompt_tokenizer(checkpoint) if _has_vocabulary(local_folder(checkpoint)) else None


def _find_file(source: PathName) -> Path:
    """The file that `source` names, or the place of `tokenizer.json` in a folder that holds a tokenizer."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"tokenizer must be a model's name or a tokenizer.json, not {type(source).__name__}")
    if Path(source).is_file():
        return Path(source).absolute()
    if not (
        (Path(source).is_dir() or is_hub_name(source)) and _has_vocabulary(folder := local_folder(source))
    ):
        raise ValueError(f"there is no tokenizer at {source}")
    return folder.absolute() / "tokenizer.json"


def read_tokenizer_file(file: Path) -> "tokenizers.Tokenizer":
    reader = optional("tokenizers", "text").Tokenizer
    try:
        return reader.from_file(str(file))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{file} is not a tokenizer.json: {error}") from None


def require_tokenizer(tokenizer: PromptTokenizer | None, user: str) -> PromptTokenizer:
    if tokenizer is None:
        raise ValueError(f"{user} needs a tokenizer: give a checkpoint that has one, or set tokenizer")
    return tokenizer


def encode_setting(tokenizer: PromptTokenizer | None, name: str, text: str) -> list[int]:
    """The tokens of a setting, such as a prefix, that stands beside other tokens."""
    return require_tokenizer(tokenizer, name).encode(text, add_special_tokens=False) if text else []


@functools.lru_cache(8)
def _read(source: str, file: Path, _modified: tuple[int, ...]) -> PromptTokenizer:
    """`_modified` is only part of the cache's key, so that changed files are read again."""
    return PromptTokenizer(source, file)


def _with_vocabulary(source: PathName) -> PathName:
    """An adapter that has no tokenizer takes its base model's."""
    is_folder = isinstance(source, str | os.PathLike) and (Path(source).is_dir() or is_hub_name(source))
    if is_folder and not _has_vocabulary(folder := local_folder(source)):
        return adapter_base(folder) or source
    return source


def _has_vocabulary(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def _is_bare(file: Path) -> bool:
    has_settings = any(file.with_name(name).is_file() for name in TOKENIZER_SETTINGS)
    return file.is_file() and not (has_settings and file.name == "tokenizer.json")


def _auto_tokenizer(source: str, folder: Path) -> Any:
    for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json"):
        read_settings(folder / name)  # for an error that names the damaged file
    logging.getLogger("transformers").addFilter(_is_not_about_pytorch)
    load = optional("transformers", "text").AutoTokenizer.from_pretrained
    try:
        if is_hub_name(source):  # transformers reads some models' tokenizers by rules for their names
            repository, commit = hub_commit(source)
            auto = load(repository, revision=commit, local_files_only=True, trust_remote_code=False)
        else:
            auto = load(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises all kinds
        raise ValueError(f"transformers cannot load the tokenizer {source}: {error}") from None
    if not hasattr(auto, "backend_tokenizer"):
        raise ValueError(
            f"the tokenizer {source} is a {type(auto).__name__}, which has no form in the tokenizers library"
        )
    return auto


def _is_not_about_pytorch(record: logging.LogRecord) -> bool:
    """Without PyTorch, importing transformers warns that its models are missing. Tokenizers need none."""
    return not record.getMessage().startswith("PyTorch was not found")


def _part_text(part: object, message: int) -> str:
    if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ValueError(
            f'each part of messages[{message}] must look like {{"type": "text", "text": "..."}}, not {part!r:.60}'
        )
    return part["text"]
