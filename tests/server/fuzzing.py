"""Sends a server the requests that schemathesis makes from its OpenAPI description."""

import hypothesis
import pytest


def fuzzer(server, token):
    """The schema, its modes, a function that tries an operation, and the statuses that this has met."""
    schemathesis = pytest.importorskip("schemathesis")
    from schemathesis.specs.openapi import checks

    schema = schemathesis.openapi.from_dict(server.client.get("/openapi.json").json())
    wanted = [
        schemathesis.checks.not_a_server_error,
        checks.status_code_conformance,
        checks.content_type_conformance,
        checks.response_schema_conformance,
    ]
    options = {"base_url": server.url, "headers": {"Authorization": f"Bearer {token}"}, "checks": wanted}
    statuses = set()

    def run(operation, mode, examples, repair=lambda body: body):
        @hypothesis.settings(max_examples=examples, suppress_health_check=list(hypothesis.HealthCheck))
        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        def call(case):
            case.body = repair(case.body)
            statuses.add(case.call_and_validate(**options).status_code)

        call()

    return schema, schemathesis.GenerationMode, run, statuses
