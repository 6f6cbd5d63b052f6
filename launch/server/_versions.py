"""The versions of the index that a server holds, and the opening of a new one."""

import dataclasses
import weakref

from static_dist._index import Index, StoredArray, load_index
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

    def open(self) -> Index:
        return load_index(self.folder)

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


def served_index(retriever: ServingRetriever) -> Index:
    assert retriever._index is not None  # a grammar has no versions
    return retriever._index


def is_update(index: Index, served: Index) -> bool:
    """Whether both were loaded from the very same files, but for those of their pending changes.

    Equal contents are not enough: the files that a rebuild has replaced are deleted after a time.
    """

    def built_files(of: Index) -> object:
        trie = of._contents.built.trie
        stored = {name: array for name, array in trie.arrays.items() if isinstance(array, StoredArray)}
        return trie.outline, {name: (array.folder, array.entry) for name, array in stored.items()}

    return built_files(index) == built_files(served)


def with_trie_of(served: Index, update: Index) -> Index:
    """Holding the very same trie tells the devices and the cache of rules that what they have of it is still good."""
    built = dataclasses.replace(update._contents.built, trie=served._contents.built.trie)
    return Index(dataclasses.replace(update._contents, built=built), *update._stored_as)
