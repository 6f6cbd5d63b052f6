"""An item that has left the index keeps its ID for histories."""

import random

import pytest

import static_dist as sd
from static_dist._index import _item_table


@pytest.mark.parametrize("end_token", [None, 0])
@pytest.mark.parametrize("as_item_id", [int, "item {}".format], ids=["integers", "strings"])
def test_each_item_has_its_last_id_whatever_happened_since(tmp_path, monkeypatch, as_item_id, end_token):
    monkeypatch.setattr(_item_table, "BLOCK_ROWS", 4)
    rng = random.Random(0)

    def drawn(items):
        """Rows for these items, some of which have two IDs."""
        items = [*items, *items[:1]]
        ids = [
            [rng.randrange(1, 5) for _ in range(3 if end_token is None else rng.randint(1, 3))] for _ in items
        ]
        last.update(
            {item: min(i for i, owner in zip(ids, items, strict=True) if owner == item) for item in items}
        )
        present.update(items)
        return ids, items

    everyone = list(map(as_item_id, range(16)))
    last, present = {}, set()
    ids, items = drawn(everyone[:8])
    room = {} if end_token is None else {"end_token": end_token, "max_length": 3}
    index = sd.build_index(ids, 5, item_ids=items, **room)
    for _ in range(40):
        step = rng.choice(["remove", "remove", "add", "add", "compact", "save", "compact on disk"])
        if step == "remove":
            gone = rng.sample(sorted(present), min(3, len(present) - 1))
            index = index.update(remove=gone)
            present.difference_update(gone)
        elif step == "add":
            ids, items = drawn(rng.sample(everyone, 3))
            index = index.update(add=ids, item_ids=items)
        elif step == "compact":
            index = index.compact()
        else:
            index.save(tmp_path)
            index = sd.load_index(tmp_path) if step == "save" else sd.compact_index(tmp_path)
        assert index.history_ids(everyone) == [last.get(item) for item in everyone]
        assert {item for item in everyone if index.ids_of(item)} == present
    assert len(index.compact().contents.removed) <= 2 * len(last.keys() - present)


def test_an_item_that_came_and_went_is_folded_in_by_a_compaction(tmp_path):
    sd.build_index([[1]], 4).update(add=[[2]]).update(remove=[1]).save(tmp_path)
    index = sd.compact_index(tmp_path)
    assert index.history_ids([0, "1", 2, "x"]) == [[1], [2], None, None]
    assert not any(name.startswith("change_") for name in index.contents.arrays())
