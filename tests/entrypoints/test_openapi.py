import jsonschema
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from fastdeploy_lite.entrypoints.openapi import BODIES
from tests.support.dialects import CHAT_TOOLS
from tests.support.server import user

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
OTHER_PATHS = ["/v1/chat/completions/{id}/answer_now", "/v1/models", "/v1/models/{name}"]
OTHER_PATHS += ["/v1/responses/{id}", "/health", "/ping", "/metrics"]
# Otherwise nearly every body would name an unknown model, and the rest would generate for minutes.
BRIEF = {"model": "default", "max_completion_tokens": 2, "n": 1}


@pytest.fixture(scope="module")
def api(server):
    return schemathesis.openapi.from_url(f"{server.url}/openapi.json")


def test_the_document_is_valid_and_has_every_route(api):
    api.validate()
    assert set(api.raw_schema["paths"]) == {*BODIES, *OTHER_PATHS}


@pytest.mark.parametrize(
    ("path", "body", "wrong"),
    [
        ("/v1/chat/completions", {"messages": user([{"text": "Hi"}]), "tools": CHAT_TOOLS}, {"tools": [{}]}),
        ("/v1/chat/completions", {"messages": user("Hi"), "stop": "."}, {"guided_choice": "a"}),
        ("/v1/completions", {"prompt": "Hi"}, {"prompt": 1}),
        ("/v1/responses", {"input": "Hi"}, {"reasoning_max_tokens": "many"}),
        ("/v1/responses", {"input": user("Hi")}, {"input": [{"role": "user"}]}),
        ("/v1/messages", {"messages": user("Hi"), "system": "Be brief."}, {"thinking": {}}),
    ],
)
def test_the_document_tells_a_good_body_from_a_bad_one(api, path, body, wrong):
    content = api.raw_schema["paths"][path]["post"]["requestBody"]["content"]
    schema = content["application/json"]["schema"] | {"components": api.raw_schema["components"]}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(body) and not validator.is_valid(body | wrong)


@pytest.mark.parametrize("path", [*BODIES, *OTHER_PATHS])
def test_generated_requests_get_documented_replies(api, path):
    cases = [
        operation.as_strategy(generation_mode=mode)
        for operation in api[path].values()
        for mode in schemathesis.GenerationMode
    ]

    @given(st.one_of(cases))
    @settings(max_examples=15, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    def check(case):
        if isinstance(case.body, dict):
            case.body |= BRIEF
        case.call_and_validate(checks=CHECKS)

    check()
