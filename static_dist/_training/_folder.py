"""The output folder: a Hugging Face checkpoint at the end, and until then what a killed run goes on from."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import string
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from static_dist._base import optional, write_synced
from static_dist._hub import TRAINED_FOR, fingerprint, local_folder, read_settings
from static_dist._index import Index, check_trained_for, codebooks_digest, make_token_map
from static_dist._training import _network
from static_dist._training._network import Shape, Weights
from static_dist._training._sequences import ROW_ITEMS

_SPECIAL_TOKENS = {"bos_token": "<s>", "unk_token": "<unk>", "pad_token": "<pad>"}  # the first is `START`
_TOKEN_FORMAT = "<{letter}_{code}>"
_RECORD = "training.json"
_UNFINISHED = "unfinished"


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A token for every code, used or not, so that the model can spell items that are added later."""

    names: list[str]
    token_map: np.ndarray  # int32 [L, V]
    trained_for: dict[str, str | None]  # what lets `serve` find these tokens, and refuse other codebooks

    @classmethod
    def of(cls, index: Index) -> "Vocabulary":
        reading = index.reading
        has_names = reading is not None and reading.code_formats is not None

        def spell(level: int, code: int) -> str:
            if reading is not None and has_names:
                return reading.spell(level, code)
            return _TOKEN_FORMAT.format(letter=string.ascii_lowercase[level], code=code)

        spelled = [spell(level, code) for level in range(index.length) for code in range(index.vocab_size)]
        names = list(dict.fromkeys([*_SPECIAL_TOKENS.values(), *spelled]))
        tokens = {name: token for token, name in enumerate(names)}
        token_map = np.array([tokens[name] for name in spelled], np.int32).reshape(index.length, -1)
        trained_for = {
            "token_format": None if has_names else _TOKEN_FORMAT,
            "codebooks": codebooks_digest(index),
        }
        return cls(names, token_map, trained_for)


@dataclasses.dataclass(frozen=True)
class Earlier:
    """A model to go on from."""

    shape: Shape
    weights: Weights
    digest: str

    @classmethod
    def read(cls, name: str, index: Index) -> "Earlier":
        folder = local_folder(name)
        trained_for = read_settings(folder / "tokenizer_config.json").get(TRAINED_FOR)
        if trained_for is None:
            raise ValueError(f"train goes on only from a model that it made, and {name} is not one")
        check_trained_for(index, trained_for)
        vocabulary = Vocabulary.of(index)
        config = read_settings(folder / "config.json")
        token_map = make_token_map(index, folder, trained_for["token_format"])
        if config["vocab_size"] != len(vocabulary.names) or not np.array_equal(
            token_map, vocabulary.token_map
        ):
            raise ValueError(
                f"{name} was trained for an index of other levels or codes; leave --checkpoint out"
            )
        folder = local_folder(name, weights=True)
        safetensors = optional("safetensors", "train")
        try:
            weights = optional("safetensors.numpy", "train").load_file(folder / "model.safetensors")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{folder / 'model.safetensors'} is damaged: {error}") from None
        weights = {key: values.astype(np.float32) for key, values in weights.items()}
        return cls(Shape(config["hidden_size"], config["num_hidden_layers"]), weights, fingerprint(folder))


def write_model(folder: Path, weights: Weights, shape: Shape, vocabulary: Vocabulary) -> None:
    tokenizers = optional("tokenizers", "train")
    start, unknown, padding = special = list(_SPECIAL_TOKENS.values())
    words = tokenizers.models.WordLevel({name: token for token, name in enumerate(special)}, unknown)
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(vocabulary.names[len(special) :])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, _network.START)]
    )
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": len(vocabulary.names),
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.width // _network.HEAD_SIZE,
        "max_position_embeddings": ROW_ITEMS * len(vocabulary.token_map),
        "rope_theta": _network.ROPE_THETA,
        "rms_norm_eps": _network.EPSILON,
        "tie_word_embeddings": True,
        "bos_token_id": _network.START,
        "pad_token_id": special.index(padding),
        "eos_token_id": None,
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", TRAINED_FOR: vocabulary.trained_for}
    files = {
        "config.json": _as_json(config),
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": _as_json(settings | _SPECIAL_TOKENS),
        "model.safetensors": optional("safetensors.numpy", "train").save(weights, metadata={"format": "pt"}),
    }
    for name, data in files.items():
        write_synced(folder / name, data)


def _as_json(values: Mapping[str, Any]) -> bytes:
    return json.dumps(values, indent=2).encode() + b"\n"


def check_output(folder: Path) -> None:
    is_ours = (folder / _RECORD).is_file() or (folder / _UNFINISHED).is_dir()
    if folder.exists() and not (folder.is_dir() and (is_ours or not any(folder.iterdir()))):
        raise ValueError(
            f"--output must be a new or empty folder, or one that train wrote, and {folder} is not"
        )


class Output:
    """A model that is there already stays whole, and can be served, until its successor is."""

    def __init__(self, folder: Path, job: str):
        self._folder = folder
        self._job = job
        self._state = folder / _UNFINISHED / f"{job}.npz"  # a run with a mistyped flag destroys no other's

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._folder, os.O_RDONLY)
        with contextlib.ExitStack() as stack:
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another run is training {self._folder}") from None
            yield

    def is_finished(self, minutes: float) -> bool:
        """Whether the folder holds what this job would make."""
        record = read_settings(self._folder / _RECORD)
        wanted = {"job": self._job, "minutes": minutes, "files": fingerprint(self._folder)}
        return record | wanted == record

    def load_state(self) -> list[np.ndarray]:
        if not self._state.exists():
            return []
        with np.load(self._state) as stored:
            return list(stored.values())

    def save_state(self, arrays: Sequence[np.ndarray]) -> None:
        self._state.parent.mkdir(exist_ok=True)
        with (partial := self._state.with_suffix(".partial")).open("wb") as file:
            np.savez(file, *arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._state)

    def finish(
        self, weights: Weights, shape: Shape, vocabulary: Vocabulary, record: Mapping[str, Any]
    ) -> None:
        staged = self._folder / _UNFINISHED / "model"
        staged.mkdir(parents=True, exist_ok=True)
        write_model(staged, weights, shape, vocabulary)
        write_synced(staged / _RECORD, _as_json({**record, "job": self._job, "files": fingerprint(staged)}))
        for file in sorted(staged.iterdir()):
            file.replace(self._folder / file.name)
        shutil.rmtree(self._folder / _UNFINISHED)
