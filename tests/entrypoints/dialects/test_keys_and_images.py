import base64

import anthropic
import pytest

from tests.support.dialects import anthropic_client
from tests.support.server import user, wait_until

QUESTION = {"type": "text", "text": "What animal is this?"}
GREEDY = {"temperature": 0}


def test_each_client_sends_its_key_and_an_image_in_its_own_way(guarded_vision, cat):
    data = base64.b64encode(cat).decode()
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    part = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    message = anthropic_client(guarded_vision, "sesame").messages.create(
        model="default", messages=user([block, QUESTION]), max_tokens=12, extra_body=GREEDY
    )
    response = guarded_vision.client.with_options(api_key="sesame").responses.create(
        model="default", input=user([part, QUESTION | {"type": "input_text"}]), max_output_tokens=12, **GREEDY
    )
    assert "cat" in response.output_text.lower() and message.content[0].text == response.output_text


def test_a_wrong_key_is_refused_in_anthropic_s_shape(guarded_vision):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client(guarded_vision, "wrong").messages.count_tokens(model="default", messages=user("Hi"))
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


def test_only_the_page_is_served_without_the_key(guarded_vision):
    http = guarded_vision.http
    statuses = [reply.status_code for reply in (http.get("/"), http.post("/"), http.get("/openapi.json"))]
    assert statuses == [200, 401, 401]


def test_a_full_server_still_takes_answer_now(guarded_vision):
    http, key = guarded_vision.http, {"x-api-key": "sesame"}
    body = {"messages": user("Hi"), "stream": True, "ignore_eos": True}
    with http.stream("POST", "/v1/messages", json=body, headers=key | {"x-request-id": "mine"}):
        assert http.post("/v1/messages", json=body, headers=key).json()["error"]["type"] == "rate_limit_error"
        assert http.post("/v1/chat/completions/mine/answer_now", headers=key).status_code == 200
    wait_until(lambda: http.post("/tokenize", json={"prompt": "Hi"}, headers=key).is_success)
