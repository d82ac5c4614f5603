"""What the tests of /v1/messages and /v1/responses share."""

import json
from typing import Literal

import anthropic
from pydantic import BaseModel

from tests.support.models import CALL, NEVER_CLOSE

QUESTION = "Why is the sky blue?"
GREEDY = {"temperature": 0, "logit_bias": NEVER_CLOSE}
EAGER = {"temperature": 0, "logit_bias": NEVER_CLOSE | {CALL: 100}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "A forecast"}
CHAT_TOOLS = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
DEAD_END = {"guided_grammar": 'root ::= "x" loop\nloop ::= loop "y"'}
MARKERS = "<|im_end|></think>"


class Sky(BaseModel):
    colour: Literal["blue", "grey"]


def anthropic_client(server, api_key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=api_key, max_retries=0)


def named_events(server, path, body, headers=None):
    """A stream's events as they were sent, since the clients accept more than their types allow."""
    response = server.http.post(path, json=body | {"stream": True}, headers=headers)
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for lines in response.text.replace(": keep-alive\n\n", "").removesuffix("\n\n").split("\n\n"):
        name, data = lines.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def without_keep_alives(events):
    """A busy machine makes a Responses stream repeat its second event."""
    return events[:2] + [event for event in events[2:] if event["type"] != "response.in_progress"]


def chat_prompt(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
