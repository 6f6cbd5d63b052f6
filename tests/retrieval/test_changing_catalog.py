"""Histories with items that have gone, items that the model cannot spell, and IDs that it has not learned."""

import dataclasses

import numpy as np
import pytest

import static_dist as sd
from static_dist.retrieval import Engine, EngineOptions, Retriever, ServingLimits
from tests.launch.models import toy

IDS = [[first, second] for first in range(5) for second in range(4)]
ITEMS = [f"i{first}{second}" for first, second in IDS]
INDEX = sd.build_index(IDS, 6, item_ids=ITEMS)
# It has no token for the code 5.
MODEL = dataclasses.replace(toy(INDEX, None), token_map=np.array([[0, 1, 2, 3, 4, -1]]))


def serving(index, **limits):
    return Engine.load(index, EngineOptions.of(ServingLimits(**limits), model=MODEL))


@pytest.mark.parametrize(
    ("history", "tokens", "skipped"),
    [
        (["i01", "i23"], [0, 1, 2, 3], None),
        (["i01", "x", "i23", "x", 7], [0, 1, 2, 3], {"unknown": ["x", 7], "oldest": 0}),
        (["i00", "i01", "i02", "i03", "x", "i10"], [0, 2, 0, 3, 1, 0], {"unknown": ["x"], "oldest": 2}),
        (["i00"] * 8000 + ["i12"], [0, 0, 0, 0, 1, 2], {"unknown": [], "oldest": 7998}),
        ([], [], None),
    ],
)
def test_a_history_keeps_its_newest_known_items(history, tokens, skipped):
    ready = serving(INDEX.update(remove=["i01"]), max_prompt_tokens=7).check({"history": history})
    assert (ready.tokens.tolist(), ready.history_skipped) == (tokens, skipped)


def test_an_answer_says_what_its_history_lost_and_holds_no_withheld_item(caplog):
    index = INDEX.update(add=[[5, 0], [4, 5], [4, 4]], item_ids=["odd", "odder", "new"], remove=["i00"])
    requests = [{"history": ["i00", "odd", "i11"]}, {"prompt": [0, 0, 1, 1]}]
    skipping, plain = Retriever(index, model=MODEL, beam_size=30).retrieve(requests)
    assert skipping == plain | {"history_skipped": {"unknown": ["odd"], "oldest": 0}}
    assert {result["items"][0] for result in plain["results"]} == {*ITEMS[1:], "new"}
    assert "2 items are withheld, such as 'odd': the model has no token for the code 5" in caplog.text


def test_a_withheld_item_blocks_no_later_change():
    added = INDEX.update(add=[[5, 0]], item_ids=["odd"])
    engine = serving(INDEX)
    for index in (
        added,
        added.update(remove=["i00"]),
        added.compact(),
        added.compact().update(remove=["i01"]),
    ):
        engine = engine.with_index(index)
        for each in (engine, serving(index)):
            assert each.withheld.items == {"odd"}
            assert each.constraint.index.num_items == index.num_items - 1
    assert not engine.with_index(added.compact().update(remove=["odd"])).withheld.items


def test_a_model_that_cannot_spell_many_items_is_refused():
    with pytest.raises(ValueError, match="no token for the code 5, which items use at level 0"):
        serving(sd.build_index([[first + 1, second] for first, second in IDS], 6))


def test_an_index_with_other_ids_is_not_taken_up():
    engine = serving(INDEX)
    for refitted in (IDS[::-1], [[*codes, 0] for codes in IDS]):
        with pytest.raises(ValueError, match="20 of 20 items compared have other IDs"):
            engine.with_index(sd.build_index(refitted, 6, item_ids=ITEMS))
    with pytest.raises(ValueError, match="other IDs"):
        engine.with_index(INDEX.update(add=IDS[::-1], item_ids=ITEMS))
    engine.with_index(sd.build_index([*IDS[1::-1], *IDS[2:]], 6, item_ids=ITEMS))  # two have changed
    engine.with_index(sd.build_index(IDS[:5], 6, item_ids=list("abcde")))  # all are new


def test_row_numbers_may_shift():
    engine = serving(sd.build_index(IDS[:8], 6))
    engine.with_index(sd.build_index(IDS[1:9], 6))
    with pytest.raises(ValueError, match="other IDs"):
        engine.with_index(sd.build_index(IDS[8:], 6))
