"""An item with several rows takes one place, and is shown and counted as the row that passed."""

import jax.numpy as jnp
import pytest

import static_dist as sd
from static_dist.launch import Model
from static_dist.retrieval import Retriever, evaluate

INDEX = sd.build_index(
    [[0], [1], [1], [2], [3], [4], [5]],
    item_ids=["nyc", "nyc", "oslo", "lima", "nyc", "rome", "bern"],
    fields={
        "price": [99, 5, 1, 2, 6, 3, 4],
        "brand": ["X", "C", "O", "C", "C", "R", "X"],
        "sizes": [[[1, 2], [3]], [[1]], [], [[3], None], [], None, [[4]]],
    },
)
# Each code scores 1 below the one before.
MODEL = Model(
    params=-jnp.arange(6.0),
    prefill=lambda logits, prompts, lengths: (jnp.tile(logits, (len(prompts), 1)), logits, lengths),
    step=lambda logits, cache, tokens, position: (jnp.tile(logits, (*tokens.shape, 1)), cache),
    vocab_size=6,
)
RETRIEVER = Retriever(INDEX, model=MODEL, beam_size=6)


@pytest.mark.parametrize("scored", [{}, {"candidates": ["nyc", "oslo", "lima", "rome", "bern"]}])
def test_each_item_comes_once(scored):
    requests = [
        {"k": 4},
        {"where": "price < 10", "fields": ["price", "brand"], "max_per": {"brand": 1}},
        {"boost": "if(price > 4, 10, 0) + if(brand = 'R', 3.5, 0)"},
        {"max_per": {"sizes": 1}},
    ]
    plain, cheap, boosted, nested = RETRIEVER.retrieve([{"prompt": [0]} | each | scored for each in requests])

    def shown(answer):
        assert answer["certain"] == len(answer["results"])
        return [(*result["tokens"], *result["items"]) for result in answer["results"]]

    assert shown(plain) == [(0, "nyc"), (1, "oslo"), (2, "lima"), (4, "rome")]
    assert shown(cheap) == [(1, "nyc", "oslo"), (4, "rome"), (5, "bern")]
    assert cheap["results"][0]["fields"] == [{"price": 5, "brand": "C"}, {"price": 1, "brand": "O"}]
    # Oslo does not keep the boost of an item that was given at another ID.
    assert shown(boosted) == [(0, "nyc"), (4, "rome"), (1, "oslo"), (2, "lima"), (5, "bern")]
    oslo = boosted["results"][2]
    assert (oslo["boost"], oslo["score"]) == (0, oslo["model_score"])
    assert shown(nested) == [(0, "nyc"), (1, "oslo"), (4, "rome"), (5, "bern")]


def test_targets_that_are_not_in_the_index_are_counted_or_refused():
    requests = [{"prompt": [0], "target": target} for target in ("nyc", ["paris", "oslo"], "graz")]
    assert evaluate(RETRIEVER, requests, k=1, search_error=False)["targets_not_in_index"] == 2
    with pytest.raises(ValueError, match=r"none of the 1 targets is in the index.*'graz'"):
        evaluate(RETRIEVER, requests[2:], k=1)
