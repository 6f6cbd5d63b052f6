"""Runs a checkpoint with transformers and PyTorch, under `static_dist.hf`."""

import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.sharding import Mesh

from static_dist._base import optional
from static_dist._constraint import Constraint
from static_dist._hub import local_folder
from static_dist._search import SearchResult
from static_dist.retrieval._batching import Batch
from static_dist.retrieval.backends._backend import IdScores, scoring_options

if TYPE_CHECKING:
    import transformers


class TorchBackend:
    def __init__(
        self, model: "transformers.PreTrainedModel", options: Mapping[str, Any], decoder_prefix: Sequence[int]
    ):
        """`options` are the task's, and the tokens of the codes."""
        self._model = model
        self._options = {**options, "decoder_prefix": decoder_prefix or None}

    def search(self, batch: Batch, constraint: Constraint) -> SearchResult:
        hf = optional("static_dist.hf", "torch")
        inputs = (self._model, constraint, *_prompts_and_mask(batch))
        options = dict(self._options)
        if batch.beam_size is not None:
            return hf.beam_search(*inputs, beam_size=batch.beam_size, **options)
        key = jax.random.key(np.uint32(options.pop("seed")))
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, batch.numbers())
        return hf.sample(*inputs, key=keys, **options)

    def score(self, batch: Batch, constraint: Constraint | None) -> list[IdScores]:
        hf = optional("static_dist.hf", "torch")
        # `hf.score` splits the sequences into equal groups. Whole groups keep their shape the same for any list.
        group = max(1, hf._MOST_TOKENS_A_GROUP // batch.requests[0].sequences.shape[1])
        result = hf.score(
            self._model,
            constraint,
            *_prompts_and_mask(batch),
            ids=batch.sequences(group),
            decoder_prefix=self._options["decoder_prefix"],
            **scoring_options(self._options, constraint),
        )
        return [IdScores.of(jax.device_get(result))]

    def compile(self, batch: Batch, constraint: Constraint | None) -> None:
        """The small JAX programs between the model's calls are compiled only as they are reached."""


def _prompts_and_mask(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    lengths = batch.lengths()
    return batch.prompts()[:, : lengths.max()], np.arange(lengths.max()) < lengths[:, None]


def check_mesh(mesh: Mesh) -> None:
    if mesh.is_multi_process:
        raise ValueError("the torch backend runs in one process; for several, use the jax backend")
    if mesh.shape.get("model", 1) > 1:
        raise ValueError("the torch backend cannot split weights over a model axis; use the jax backend")


def load_torch_model(
    name: str | os.PathLike[str], dtype: str
) -> tuple["transformers.PreTrainedModel", list[Path]]:
    """The model, on PyTorch's GPU if it has one, and the folders that its weights came from."""
    torch = optional("torch", "torch")
    transformers = optional("transformers", "torch")
    names = [name, *_base_of_adapter(local_folder(name))]
    config = transformers.AutoConfig.from_pretrained(names[-1], trust_remote_code=False)
    kind = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    model, report = kind.from_pretrained(
        name, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):  # transformers would go on with random ones
        raise ValueError(
            f"the checkpoint {name} lacks the weight {missing[0]}, which {type(model).__name__} needs"
        )
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), [local_folder(each) for each in names]


def _base_of_adapter(folder: Path) -> list[str]:
    """The name of the model that an adapter was made for, unless the folder holds a whole model."""
    settings = folder / "adapter_config.json"
    if not settings.is_file():
        return []
    if importlib.util.find_spec("peft") is None:
        raise ValueError(f"{folder} holds an adapter, which needs the peft package; install it")
    if (folder / "config.json").is_file():
        return []
    return [json.loads(settings.read_bytes())["base_model_name_or_path"]]
