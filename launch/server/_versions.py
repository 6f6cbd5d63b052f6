"""The versions of the index that a server holds, and the opening of a new one."""

import dataclasses
import weakref

from static_dist._index import Index, StoredArray, Trie, load_index
from static_dist.retrieval import _ServingRetriever as ServingRetriever

NAME_LENGTH = 16  # as `static-dist inspect` shows a digest
_VERIFY_ENTRIES = 2**20


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Version:
    """A request keeps the version that checked it, and is answered by it. The last one to let go frees it."""

    number: int  # how the processes of a job refer to it; never used twice
    digest: str
    retriever: ServingRetriever

    @property
    def name(self) -> str:
        return self.digest[:NAME_LENGTH]


class Versions:
    """Process 0's account of them."""

    def __init__(self, first: Version):
        self.current = first
        self._held = [weakref.ref(first)]

    def make_current(self, version: Version) -> None:
        self._held = [held for held in self._held if held()] + [weakref.ref(version)]
        self.current = version

    def in_use(self) -> list[int]:
        """The numbers of the newest version, and of older ones that some request still has."""
        return [version.number for held in self._held if (version := held())]


class IndexOpener:
    """Opens the index in a folder, and reads the files that are new, so that no request meets a damaged one."""

    def __init__(self, folder: str, *, verify: bool):
        self.folder = folder
        self._verifies = verify
        self._verified: set[tuple[str, str, str]] = set()

    def open(self, served: Index | None) -> Index:
        """After an update, the result has the very trie of `served`, and only other pending changes.

        That is how the devices and the cache of rules know that what they hold of it is still good.
        """
        index = load_index(self.folder)
        built = index._contents.built
        if served is None or not _hold_the_same(built.trie, served._contents.built.trie):
            return index
        shared = dataclasses.replace(built, trie=served._contents.built.trie)
        return Index(dataclasses.replace(index._contents, built=shared), index._digest)

    def verify(self, index: Index) -> None:
        if not self._verifies:
            return
        stored = {
            (str(array.folder), name, array.entry.checksums): array
            for name, array in index._contents.arrays().items()
            if isinstance(array, StoredArray)
        }
        for file in stored.keys() - self._verified:
            array = stored[file]
            for start in range(0, len(array), _VERIFY_ENTRIES):
                array[start : start + _VERIFY_ENTRIES]  # reading a block verifies it
                array.release_pages()
        self._verified = set(stored)


def _hold_the_same(*tries: Trie) -> bool:
    """By their checksums, so that processes with their own copies of the files all decide alike."""
    first, second = (
        (
            trie.outline,
            {name: array.entry for name, array in trie.arrays.items() if isinstance(array, StoredArray)},
        )
        for trie in tries
    )
    return first == second
