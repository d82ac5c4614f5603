"""Parts of a request that the test model's template would not show."""

import pytest

from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.input.conversation import Conversation
from tests.support.server import user

URL = "data:image/png;base64,AAAA"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PART = {"type": "input_image", "image_url": URL}
CHAT_PART = {"type": "image_url", "image_url": {"url": URL}}
LOOK = {"type": "text", "text": "Look."}

ANTHROPIC = [
    *user([LOOK, BLOCK]),
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": ""},
            LOOK,
            *({"type": "tool_use", "id": each, "name": "zoom", "input": {"by": 2}} for each in "ab"),
        ],
    },
    *user(
        [
            {"type": "tool_result", "tool_use_id": "a", "is_error": True},
            {"type": "tool_result", "tool_use_id": "b", "content": [LOOK, BLOCK]},
        ]
    ),
]
RESPONSES = [
    *user([LOOK | {"type": "input_text"}, PART]),
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
    {"type": "message", "role": "assistant", "content": [LOOK | {"type": "output_text"}]},
    *({"type": "function_call", "call_id": each, "name": "zoom", "arguments": '{"by": 2}'} for each in "ab"),
    {"type": "function_call_output", "call_id": "a", "output": "The call failed."},
    {"type": "function_call_output", "call_id": "b", "output": [LOOK | {"type": "input_text"}, PART]},
]
CHAT = [
    *user([LOOK, CHAT_PART]),
    {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Look.",
        "tool_calls": [{"id": each, "function": {"name": "zoom", "arguments": {"by": 2}}} for each in "ab"],
    },
    {"role": "tool", "tool_call_id": "a", "content": "The call failed."},
    {"role": "tool", "tool_call_id": "b", "content": [LOOK, CHAT_PART]},
]


@pytest.mark.parametrize("asked", [MessagesRequest(messages=ANTHROPIC), ResponsesRequest(input=RESPONSES)])
def test_images_thoughts_and_parallel_calls_keep_their_places(asked):
    assert asked.as_chat().messages == Conversation(messages=CHAT).messages
