"""The manual's tables and the answers follow the one declaration of each key."""

import jsonschema
import pytest

from static_dist.retrieval import Retriever, json_schemas
from tests import support
from tests.launch.models import toy
from tests.retrieval.shop import Shop

SCHEMAS = json_schemas()


def table(name):
    rows = []
    for key, about in SCHEMAS[name]["properties"].items():
        kind = f" {about['title'].capitalize()}{most_entries(about)} |" if name == "Request" else ""
        rows.append(f"| `{key}` |{kind} {about['description'].removesuffix('.')} |")
    return "\n".join(rows)


def most_entries(about):
    most = next((form["maxItems"] for form in about["anyOf"] if "maxItems" in form), None)
    return f"; at most {most:,}" if most else ""


@pytest.mark.parametrize("name", ["Request", "Result", "Answer"])
def test_the_manual_has_the_declared_keys(name):
    assert table(name) in (support.ROOT / "docs/requests.md").read_text(), f"it should be:\n{table(name)}"


def test_requests_and_answers_have_the_declared_form():
    def check(name, value):
        jsonschema.validate(
            value, {"$ref": f"#/components/schemas/{name}", "components": {"schemas": SCHEMAS}}
        )

    shop = Shop()
    requests = [*shop.requests(12, seed=0), {"history": ["item-1", "gone"], "candidates": ["item-2", "gone"]}]
    for request, answer in zip(requests, Retriever(shop.index, model=toy).retrieve(requests), strict=True):
        check("Request", request)
        check("Answer", answer)
    with pytest.raises(jsonschema.ValidationError):
        check("Request", {"prompt": [1], "k": 0})
