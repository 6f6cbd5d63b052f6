"""Texts to vectors, by sentence-transformers itself."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from static_dist._base import optional, row_number
from static_dist._catalog import Reading, as_content, lasting_name
from static_dist._hub import embedder_files

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


class Embedder:
    """A sentence model, which is found and loaded only when it is needed.

    `given` is the caller's choice, if any, and `earlier` the record of an index whose vectors the new ones must match.
    """

    def __init__(self, given: str | None, earlier: Reading | None = None):
        self._recorded = (earlier.embedder, earlier.embedder_digest) if earlier and earlier.embedder else None
        # The hub's model may have changed, so a name without a revision stands for the index's commit.
        is_recorded = self._recorded and given in (
            None,
            self._recorded[0],
            self._recorded[0].rpartition("@")[0],
        )
        self._name = self._recorded[0] if self._recorded and is_recorded else given
        if self._name is None and earlier is None:
            self._name = DEFAULT_EMBEDDER
        if given and not is_recorded:
            self._files  # noqa: B018 (refuses another model, even if no item is new)

    @property
    def record(self) -> tuple[str, str | None]:
        """Its name, with the commit if it is on the hub, and the digest of its files."""
        if self._recorded and self._name == self._recorded[0]:
            return self._recorded
        name, _, digest = self._files
        return name, digest

    @functools.cached_property
    def _files(self) -> tuple[str, os.PathLike[str], str]:
        if self._name is None:
            raise ValueError(
                "the index was built from vectors, and does not know which model made them. Give vectors "
                "(--embedding_column), or name that model (--embedder)"
            )
        optional("huggingface_hub", "embed")
        name, folder, digest = embedder_files(self._name)
        if self._recorded and digest != self._recorded[1]:
            raise ValueError(
                f"the embedder {name} differs from the one that made the index's IDs (then {self._recorded[0]}). "
                "Set embedder to that one; or build with refit (--refit), which gives every item a new ID"
            )
        return name, folder, digest

    @functools.cached_property
    def _model(self) -> Any:
        name, folder, _ = self._files
        library = optional("sentence_transformers", "embed")
        try:
            return library.SentenceTransformer(str(folder), trust_remote_code=False, local_files_only=True)
        except Exception as error:  # the library's errors have no common base
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"the embedder {name} cannot be loaded, and no code of its own is run: {cause}"
            ) from None

    def __call__(self, texts: np.ndarray, progress: bool = False) -> np.ndarray:
        distinct, places = np.unique(texts, return_inverse=True)
        return np.asarray(self._model.encode(distinct.tolist(), show_progress_bar=progress), np.float32)[
            places
        ]


def embed_texts(
    texts: Sequence[str], embedder: str | os.PathLike[str] = DEFAULT_EMBEDDER, *, progress: bool = False
) -> np.ndarray:
    """The vectors that a build makes of these texts: float32 [texts, dimensions]. Needs the `embed` extra.

    Args:
      texts: for a row of a catalog, its columns that are not empty, joined by ", ".
      embedder: a model of sentence-transformers, as a folder or a name on the Hugging Face hub.
      progress: whether to show a progress bar.
    """
    if isinstance(texts, str) or not len(texts) or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"texts must be a list of one or more strings, not {texts!r:.60}")
    return Embedder(lasting_name(embedder))(as_content(texts, row_number), progress)
