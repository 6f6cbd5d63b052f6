"""A server on the torch back end compiles nothing once it is warm."""

import pytest

from static_dist.retrieval import Engine, EngineOptions, Retriever, ServedEngine
from tests import checkpoints
from tests.retrieval.shop import Shop
from tests.retrieval.test_serving import LIMITS, compiling_nothing, serve, warm_up

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(("varying", "config"), [(False, "cpu-1"), (True, "cpu-2x4")])
def test_no_request_compiles_after_the_warm_up(tmp_path, varying, config):
    shop = Shop(varying=varying)
    folder = checkpoints.write(tmp_path, "llama", vocab_size=1000)
    options = {
        "backend": "torch",
        "level_offsets": 3,
        "beam_size": 4,
        "max_beam_size": 8,
        "batch_size": 1 + varying,
        "config": config,
    }
    served = ServedEngine(Engine.load(shop.index, EngineOptions.of(LIMITS, checkpoint=folder, **options)))
    warm_up(served)
    requests = [
        *shop.requests(25, seed=0),
        *({"prompt": [2], "candidates": shop.names[:count]} for count in (1, 3, 250)),
        *({"prompt": [2], "candidates": [{"text": "red " * count}]} for count in (1, 5)),
    ]
    with compiling_nothing():
        answers = [serve(served, [request])[0] for request in requests]
        narrowed = serve(served, [{"prompt": [2], "beam_size": 2}])
    (narrow,) = Retriever(shop.index, checkpoint=folder, level_offsets=3, beam_size=2).retrieve(
        [{"prompt": [2]}]
    )
    assert [result["tokens"] for result in narrowed[0]["results"]] == [
        result["tokens"] for result in narrow["results"]
    ]
    assert sum(len(answer["results"]) for answer in answers) > 25
