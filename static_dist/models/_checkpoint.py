"""A loaded checkpoint, and the `Model` that a search runs."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from static_dist._base import TokenLayout, check_integer
from static_dist._constraint import Constraint
from static_dist._hub import checkpoint_folders, local_folder
from static_dist._index import Index
from static_dist._search import Model, Normalize, check_normalize
from static_dist.models import _llama
from static_dist.models._adapter import AdaptedFiles, Adapter
from static_dist.models._config import read_config, text_config
from static_dist.models._layers import Params
from static_dist.models._passes import Family, Passes, Shared, SharedForCodes
from static_dist.models._pool import PagedMemory, Pieces, Pool
from static_dist.models._saving import save_checkpoint
from static_dist.models._t5 import T5
from static_dist.models._weights import WeightFiles, load_weight

_FAMILIES: dict[str, type[Family]] = {**dict.fromkeys(_llama.MODEL_TYPES, _llama.Llama), "t5": T5}
# A search compiles again for functions that it has not seen, so equal models share theirs.
_passes = functools.lru_cache(64)(Passes)


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    """A model from `load_checkpoint`.

    Attributes:
      params: the weights, a pytree of arrays on their devices. Its layout depends on the model and the platform.
      folder: where the checkpoint's files are on this machine.
    """

    params: Params = dataclasses.field(repr=False)
    folder: Path
    _family: Family = dataclasses.field(repr=False)
    # Like `params`, with a `Weight` that says where each array is stored. None if the files hold more than
    # `params` can give back.
    _weights: Params | None = dataclasses.field(repr=False, kw_only=True, default=None)

    @property
    def vocab_size(self) -> int:
        """How many tokens the model reads and scores."""
        return self._family.vocab_size

    def model(
        self,
        constraint: Constraint | Index,
        *,
        token_map: ArrayLike | None = None,
        offsets: int | Sequence[int] = 0,
        normalize: Normalize = "vocab",
    ) -> Model:
        """The functions for searching or sampling under `constraint`, at any beam width.

        Give the search the returned model's `token_map` and `offsets`, and not the ones given here: a model that
        scores only the codes does that translation itself.

        Args:
          constraint: a constraint or an index. Only its `length` and `vocab_size` are used.
          token_map: int [length, vocab_size], each code's token in the model, as from `make_token_map`.
          offsets: in place of `token_map`, the token of code 0: one offset, or one for each level.
          normalize: the search's `normalize`. Under "level" and "allowed", the model computes only the logits
            of each level's codes, and a search under "vocab" is refused.
        """
        check_normalize(normalize)
        if not isinstance(constraint, Constraint | Index):
            raise ValueError(f"constraint must be a constraint or an index, not {type(constraint).__name__}")
        layout = TokenLayout.of(offsets, token_map, constraint.length, constraint.vocab_size)
        if layout.table_width > self.vocab_size:
            raise ValueError(
                f"token_map has the token {layout.table_width - 1}, but the model in {self.folder} has only "
                f"{self.vocab_size} tokens; after adding tokens, call resize_token_embeddings and save it again"
            )
        # Picking out rows pays only if they are a small part of the output layer, as a grammar's are not.
        count = constraint.vocab_size
        few_codes = 2 * count <= self.vocab_size and max(layout.offsets) + count <= self.vocab_size
        codes_only = normalize != "vocab" and few_codes
        passes = _passes(self._family, constraint.length, count if codes_only else None)
        return Model(
            params=self.params,
            prefill=functools.partial(
                passes.prefill,
                code_tokens=layout if codes_only else None,
                shared=Shared if normalize == "vocab" else SharedForCodes,
            ),
            step=passes.step,
            step_many=passes.step_many,
            reorder=passes.reorder,
            vocab_size=self.vocab_size,
            offsets=0 if codes_only else offsets,
            token_map=None if codes_only else layout.table,
        )

    def logits(self, params: Params, prompts: ArrayLike, lengths: ArrayLike, outputs: ArrayLike) -> jax.Array:
        """The logits for each token of `outputs`, given its prompt and the tokens before it (teacher forcing).

        It can be compiled, and differentiated with respect to `params`. There is no dropout.

        Args:
          params: `self.params`, or weights trained from them.
          prompts: int [batch, width], padded on the right.
          lengths: int [batch], the prompts' lengths.
          outputs: int [batch, length], tokens of the model. Pad shorter ones on the right, with any token or -100.

        Returns:
          float32 [batch, length, vocab_size].
        """
        length = np.shape(outputs)[-1] if np.ndim(outputs) else 0
        return Passes(self._family, length).teacher_forced(params, prompts, lengths, outputs)

    def save(self, params: Params, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that transformers and `load_checkpoint` read: `params`, with this one's other files.

        The weights keep their type, which config.json then names. They go into one `model.safetensors`, which
        takes the place of an earlier one only when it is complete. They must all fit in this process's memory, and be
        on its own devices.

        Args:
          params: `self.params`, or weights trained from them.
          folder: a new or empty folder, or one that holds a checkpoint of this model, such as `self.folder`.
        """
        if self._weights is None:
            raise ValueError(
                f"{self.folder} holds an adapter, or a model for images too, which save cannot write; "
                "train from a checkpoint of the whole language model alone"
            )
        save_checkpoint(params, Path(folder), like=self.params, weights=self._weights, source=self.folder)


@dataclasses.dataclass(frozen=True, eq=False)
class PageReader:
    """A checkpoint's pass over prompts, for a pool of pages. Its models' `prefill` takes a `PagedMemory` as prompts."""

    params: Params
    family: Family

    @property
    def has_encoder(self) -> bool:
        return isinstance(self.family, T5)

    def empty_pool(self, *, lanes: int, pages: int) -> Pool:
        shape = self.family.key_shape(self.params["embedding"].dtype)
        return Pool.empty(shape, self.family.width, lanes=lanes, pages=pages)

    def read(self, params: Params, pool: Pool, pieces: Pieces, table: jax.Array, blocks: jax.Array) -> Pool:
        """The table and its blocks in use have a row for each piece."""
        return self.family.read_pieces(params, PagedMemory(pool, table, blocks), pieces)


def page_reader(checkpoint: Checkpoint) -> PageReader:
    return PageReader(checkpoint.params, checkpoint._family)


def load_checkpoint(
    name: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    decoder_prefix: Sequence[int] = (),
) -> Checkpoint:
    """Reads a Llama, Mistral, Qwen 2 or 3, Gemma 2 or 3, or T5 checkpoint that transformers saved as safetensors.

    A LoRA adapter of PEFT is merged into the model that it names.
    A setting that would change the results and is not implemented is refused by name, with a `ValueError`.

    Args:
      name: a folder, or a model's name on the Hugging Face hub, which may end in `@revision`.
      mesh: where the weights go. They are split over its `model` axis, if it has one, and copied along the
        others. By default they go to JAX's default device.
      dtype: "float32" or "bfloat16", for the weights and the cache, whatever type the files hold.
      decoder_prefix: for T5, tokens that the decoder reads after its start token and before each output, such
        as `<|sid_begin|>`. They are not scored.
    """
    return _load(name, mesh=mesh, dtype=dtype, decoder_prefix=decoder_prefix, shapes_only=False)


def checkpoint_shapes(
    name: str | os.PathLike[str],
    *,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "float32",
    decoder_prefix: Sequence[int] = (),
) -> Checkpoint:
    """As `load_checkpoint`, with a `jax.ShapeDtypeStruct` for each weight: to compile for absent devices."""
    return _load(name, mesh=mesh, dtype=dtype, decoder_prefix=decoder_prefix, shapes_only=True)


def _load(
    name: str | os.PathLike[str],
    *,
    mesh: Mesh | None,
    dtype: DTypeLike,
    decoder_prefix: Sequence[int],
    shapes_only: bool,
) -> Checkpoint:
    if dtype is None or dtype not in ("float32", "bfloat16", jnp.float32, jnp.bfloat16):
        raise ValueError(f"dtype must be float32 or bfloat16, not {dtype!r}")
    if not isinstance(mesh, Mesh | None):
        raise ValueError(f"mesh must be a jax.sharding.Mesh, as from sharding.load_mesh, not {mesh!r:.80}")
    # The settings come first, so that a refusal does not wait for the weights to download.
    folder, adapter_folder = checkpoint_folders(name)
    whole_config = read_config(folder)
    config = text_config(whole_config)
    text_part = config is not whole_config
    family = _FAMILIES[config.choice("model_type", _FAMILIES)].from_config(config)
    adapter = None if adapter_folder is None else Adapter(local_folder(name, weights=True))
    if adapter and adapter.vocab_size:
        family = dataclasses.replace(family, vocab_size=adapter.vocab_size)
    prefix = [check_integer("a token of decoder_prefix", t, 0, family.vocab_size - 1) for t in decoder_prefix]
    if isinstance(family, T5):
        family = dataclasses.replace(family, start_tokens=(*family.start_tokens, *prefix))
    elif prefix:
        raise ValueError(
            "decoder_prefix is for T5; for this model, put those tokens at the end of each prompt"
        )
    folder, _ = checkpoint_folders(name, weights=True)
    if adapter is None:
        files = WeightFiles(folder, text_part=text_part)
    else:
        files = AdaptedFiles(folder, adapter, tied=family.tied, text_part=text_part)
    weights = family.weights(files)
    files.check(jax.tree.leaves(weights), ignored=family.ignored_weights)
    load = functools.partial(load_weight, files, mesh=mesh, dtype=jnp.dtype(dtype), shapes_only=shapes_only)
    params = jax.tree.map(load, weights)
    return Checkpoint(
        params, adapter_folder or folder, family, _weights=None if adapter or text_part else weights
    )
