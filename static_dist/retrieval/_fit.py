"""Whether an index fits a model: which items the model cannot spell, and whether IDs still mean what it learned."""

import dataclasses
import weakref

import numpy as np

from static_dist._hub import PromptTokenizer, load_tokenizer
from static_dist._index import Index, ItemId, Trie
from static_dist.retrieval._code_tokens import CodeTokens

_MOST_WITHHELD = 0.1  # of the built items. Beyond that, the model is more likely meant for another index
_MOST_CHANGED = 0.2  # of the items that a new version keeps. A refit of the codes changes nearly all
_FEW_CHANGED = 10  # so many IDs may change in any catalog, unless they are most of it
_COMPARED_ITEMS = 500
_BLOCK = 2**16

# Finding them reads every ID, and updates keep the trie.
_UNSPELLABLE: weakref.WeakKeyDictionary[Trie, tuple[bytes, list[ItemId]]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Withheld:
    """Items that are in the index, and in no answer, since the model has no token for one of their codes."""

    items: frozenset[ItemId] = frozenset()
    cause: str = ""

    def __str__(self) -> str:
        count = "1 item is" if len(self.items) == 1 else f"{len(self.items):,} items are"
        return f"{count} withheld, such as {min(self.items)!r:.60}: {self.cause}."


def withhold(index: Index, code_tokens: CodeTokens) -> tuple[Index, Withheld]:
    """The index without the items that the model cannot spell."""
    if (cause := code_tokens.lack(index)) is None:
        return index, Withheld()
    built, *added = (edited.trie for edited in index.contents.tries)
    most = max(1, int(_MOST_WITHHELD * built.outline.num_items))
    unspellable = _unspellable(built, code_tokens.spellable, most)
    if len(unspellable) > most:
        raise ValueError(cause)
    for trie in added:
        unspellable = unspellable + _unspellable(trie, code_tokens.spellable, trie.outline.num_items)
    found = zip(unspellable, index.ids_of_batch(unspellable), strict=True)
    items = frozenset(item for item, ids in found if not all(map(code_tokens.can_spell, ids)))
    rest = index.update(remove=list(items)) if items else index
    if items and not rest.num_items:
        raise ValueError(cause)
    return rest, Withheld(items, cause)


def _unspellable(trie: Trie, spellable: np.ndarray, most: int) -> list[ItemId]:
    """The trie's items that have such an ID, removed or not. It stops looking once there are more than `most`."""
    table, items = _UNSPELLABLE.get(trie, (b"", []))
    if table != spellable.tobytes():
        items = []
        for start in range(0, trie.outline.num_items, _BLOCK):
            positions = np.arange(start, min(start + _BLOCK, trie.outline.num_items))
            is_spelled = spellable[np.arange(len(spellable)), trie.ids(positions)].all(1)
            items += trie.item_ids(positions[~is_spelled]).tolist()
            if len(items) > most:
                break
        _UNSPELLABLE[trie] = spellable.tobytes(), items
    return items


def check_same_vocabulary(old: PromptTokenizer | None, new: PromptTokenizer | None) -> None:
    """A grammar's masks were made for the old one's tokens."""
    if old is not None and (
        new is None or load_tokenizer(old, 0).vocabulary != load_tokenizer(new, 0).vocabulary
    ):
        raise ValueError(
            "the grammar was made for the old model's tokenizer, and the new one differs; start again for it"
        )


def check_same_ids(old: Index, old_tokens: CodeTokens, new: Index, new_tokens: CodeTokens) -> None:
    """Refuses a new version in which many items are spelled with other tokens. It compares a sample."""
    trie = old.contents.built.trie
    count = trie.outline.num_items
    positions = np.unique(np.linspace(0, count - 1, _COMPARED_ITEMS).astype(np.int64))
    sample = trie.item_ids(positions)
    if new.contents.built.trie is trie and np.array_equal(old_tokens.table, new_tokens.table):
        added = new.contents.added  # an update gives an item another ID only by adding it again
        if added is None or added is old.contents.added or not added.has(sample).any():
            return
    items = sample.tolist()
    pairs = [pair for pair in zip(old.ids_of_batch(items), new.ids_of_batch(items), strict=True) if all(pair)]
    if pairs and new.contents.provenance.next_row is not None and new.length == old.length:
        # Row numbers shift from one build to the next, so it is enough that an ID is still some item's.
        padded = [(before[0] + [old.end_token or 0] * old.length)[: old.length] for before, _ in pairs]
        for (before, after), owners in zip(pairs, new.items_batch(padded), strict=True):
            after += before[:1] if owners else []
    changed = sum(
        {tuple(old_tokens.of(codes)) for codes in before}.isdisjoint(
            tuple(new_tokens.of(codes)) for codes in after
        )
        for before, after in pairs
    )
    if changed > max(_MOST_CHANGED * len(pairs), min(_FEW_CHANGED, len(pairs) / 2)):
        raise ValueError(
            f"{changed:,} of {len(pairs):,} items compared have other IDs than before, as after refitting the codes, "
            "and the model has learned the old ones; put a model that was trained on the new IDs in the checkpoint's "
            "place, and send the server SIGHUP"
        )
