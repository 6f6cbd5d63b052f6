"""Which model a server has: the name that answers give it, and whether its files have changed."""

import dataclasses
import hashlib
from pathlib import Path

from static_dist._hub import SMALL_FILES, checkpoint_folders, digest_files, load_prompt_tokenizer, model_files

NAME_LENGTH = 16  # as `static-dist inspect` shows a digest


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:NAME_LENGTH]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelVersion:
    name: str  # the same for every copy of the model
    files: "ModelFiles | None" = None  # None for a model of the user's own
    weights: str = ""  # a digest of those alone
    stamps: object = None  # of the files, before they were read

    def check_unchanged(self) -> None:
        """After loading, which may otherwise have read parts of two models."""
        if self.files is not None and self.files.stamps() != self.stamps:
            raise ValueError(
                f"{self.files.checkpoint} changed while it was read; send SIGHUP again once it is whole"
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFiles:
    checkpoint: str
    tokenizer: str | None
    takes_pickles: bool

    def version(self) -> ModelVersion:
        """It reads every file, and fetches those of a model on the hub."""
        stamps = self.stamps()
        folders = checkpoint_folders(self.checkpoint, weights=True, pickles=self.takes_pickles)
        files = [file for folder in folders if folder for file in model_files(folder)]
        settings = [file for file in files if file.name in SMALL_FILES]
        if self.tokenizer is not None:
            own = load_prompt_tokenizer(self.tokenizer).file
            settings += filter(Path.is_file, [own, *map(own.with_name, SMALL_FILES)])
        weights = digest_files([file for file in files if file.name not in SMALL_FILES])
        name = short_digest(weights + digest_files(settings))
        return ModelVersion(name=name, files=self, weights=weights, stamps=stamps)

    def stamps(self) -> object:
        """Quick to read, and different after any change. A name on the hub has none, and stands for one commit."""
        files = model_files(Path(self.checkpoint))
        if self.tokenizer is not None:
            files += [Path(self.tokenizer), *model_files(Path(self.tokenizer))]
        stats = [file.stat() for file in files if file.is_file()]
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]
