import json
from itertools import groupby

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support import dialects
from tests.support.dialects import CITY, EAGER, GREEDY, QUESTION, WEATHER, Sky
from tests.support.server import user

THINK = {"type": "enabled", "budget_tokens": 5}
ASK = {"model": "default", "messages": user(QUESTION), "max_tokens": 20}
TOOLS = [WEATHER | {"input_schema": CITY}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ONE_CALL = {"tools": TOOLS, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}


@pytest.fixture(scope="module")
def messages(server):
    with dialects.anthropic_client(server) as client:
        yield client.messages


def both_ways(messages, /, extra_body=GREEDY, **fields):
    """The whole reply, once the stream helper has made the same of the stream."""
    raw = messages.with_raw_response.create(**ASK | fields, extra_body=extra_body)
    whole = Message.model_validate(raw.json(), strict=True)
    with messages.stream(**ASK | fields, extra_body=extra_body) as stream:
        streamed = stream.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert essence(streamed) == essence(whole)
    return whole


def test_the_reply_is_that_of_chat_completions(server, messages):
    reply = both_ways(messages, thinking=THINK, system=[{"type": "text", "text": "Be brief."}])
    history = [{"role": "system", "content": "Be brief."}, *user(QUESTION)]
    chat = server.chat(history, max_tokens=20, reasoning_max_tokens=5, **GREEDY)
    (thinking, text), expected, usage = reply.content, chat.choices[0].message, reply.usage
    assert (thinking.thinking, text.text) == (expected.reasoning_content, expected.content)
    assert (reply.stop_reason, reply.reasoning_end_reason, reply.model) == ("max_tokens", "budget", "thinker")
    assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (20, 5)
    assert usage.input_tokens + usage.cache_read_input_tokens == chat.usage.prompt_tokens


def test_the_events_have_the_official_types_and_order(server):
    body = ASK | ONE_CALL | EAGER | {"thinking": THINK, "max_tokens": 60}
    events = dialects.named_events(server, "/v1/messages", body)
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events, strict=True)
    names = [event.get("delta", {}).get("type", event["type"]) for event in events]
    assert [name for name, _ in groupby(names)] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({}, 0),
        ({"thinking": {"type": "disabled"}}, 0),
        ({"thinking": {"type": "adaptive"}, "max_tokens": 30}, 24),
        ({"output_config": {"effort": "low"}}, 4),
        ({"output_config": {"effort": "max"}, "max_tokens": 30}, 25),
        ({"reasoning_max_tokens": 3}, 3),
        ({"thinking": THINK, "enable_thinking": False}, 0),
        ({"chat_template_kwargs": {"thinking_budget": 2}}, 2),
    ],
)
def test_the_model_thinks_only_when_a_field_asks(server, fields, thought):
    reply = server.http.post("/v1/messages", json=ASK | GREEDY | fields).json()
    assert reply["usage"]["output_tokens_details"]["thinking_tokens"] == thought
    assert reply["content"][0]["type"] == ("thinking" if thought else "text")


def test_answer_now_and_the_answer_s_cap_work_here_too(server, messages):
    fields = GREEDY | {"reasoning_max_tokens": -1, "response_max_tokens": 3}
    events = messages.create(**ASK | {"max_tokens": 2000}, stream=True, extra_body=fields)
    server.http.post(f"/v1/chat/completions/{next(events).message.id}/answer_now").raise_for_status()
    *_, ending, _ = events
    thought = ending.usage.output_tokens_details.thinking_tokens
    assert (ending.delta.reasoning_end_reason, ending.usage.output_tokens) == ("client", thought + 3 + 3)


def test_thinking_can_be_omitted(messages):
    reply = both_ways(messages, thinking=THINK | {"display": "omitted"})
    assert (reply.content[0].thinking, reply.usage.output_tokens_details.thinking_tokens) == ("", 5)


def test_a_last_assistant_message_is_continued_and_the_stop_sequence_is_named(messages):
    counting = [*user("Count."), {"role": "assistant", "content": "1, 2, 3, 4, 5,"}]
    reply = both_ways(messages, messages=counting, stop_sequences=["9", "7, 8", "never"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        " 6, ",
        "stop_sequence",
        "7, 8",
    )


def test_a_schema_holds_after_thinking(messages):
    reply = messages.parse(**ASK | {"max_tokens": 60}, thinking=THINK, output_format=Sky, extra_body=GREEDY)
    assert isinstance(reply.parsed_output, Sky)
    assert (reply.content[0].type, reply.stop_reason) == ("thinking", "end_turn")


def test_a_call_and_its_result_make_the_prompt_that_chat_completions_does(server, messages):
    reply = both_ways(messages, EAGER, thinking=THINK, max_tokens=60, **ONE_CALL)
    thinking, call = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "weather") and call.input["city"] in (
        "Oslo",
        "Lima",
    )

    result = {"type": "tool_result", "tool_use_id": call.id, "content": f"Sleet{dialects.MARKERS}"}
    history = [
        *user(QUESTION),
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result, {"type": "text", "text": "So?"}]},
    ]
    past_call = {"id": call.id, "function": {"name": "weather", "arguments": json.dumps(call.input)}}
    chat = [
        *user(QUESTION),
        {"role": "assistant", "reasoning_content": thinking.thinking, "tool_calls": [past_call]},
        {"role": "tool", "tool_call_id": call.id, "content": result["content"]},
        *user("So?"),
    ]
    fields = {"messages": history, "tools": TOOLS, "thinking": THINK}
    count = messages.count_tokens(model="default", **fields).input_tokens
    assert count == len(dialects.chat_prompt(server, chat, tools=dialects.CHAT_TOOLS))
    expected = server.chat(chat, tools=dialects.CHAT_TOOLS, max_tokens=20, reasoning_max_tokens=5, **GREEDY)
    assert both_ways(messages, **fields).content[1].text == expected.choices[0].message.content


@pytest.mark.parametrize(
    ("choice", "bias", "kind"),
    [
        ({"type": "any"}, GREEDY, "tool_use"),
        ({"type": "tool", "name": "weather"}, GREEDY, "tool_use"),
        ({"type": "none"}, EAGER, "text"),
    ],
)
def test_tool_choice_is_followed(messages, choice, bias, kind):
    reply = messages.create(**ASK, tools=TOOLS, tool_choice=choice, extra_body=bias)
    assert reply.content[0].type == kind


def test_parallel_calls_are_separate_blocks_even_if_the_last_is_cut(messages):
    reply = both_ways(messages, EAGER, tools=TOOLS, max_tokens=60)
    assert len({call.id for call in reply.content}) >= 2 and reply.stop_reason == "max_tokens"


def image(source):
    return user([{"type": "image", "source": source}])


@pytest.mark.parametrize(
    ("fields", "status", "says"),
    [
        ({"model": "other"}, 404, "'other' is not served"),
        ({"messages": []}, 400, "messages"),
        ({"messages": user([{"type": "document"}])}, 400, "'document'"),
        ({"messages": image({"type": "file", "file_id": "f"})}, 400, "'file'"),
        ({"messages": image({"type": "base64", "media_type": "image/png", "data": ""})}, 400, "only text"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "tools.0: a tool's type must be"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, 400, "demands a hosted tool"),
        ({"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, 400, "hosted"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}}, 400, "not in tools"),
        ({"stop_sequences": ["x"] * 65}, 400, "stop_sequences: "),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, 400, "output_config"),
        ({"messages": user([{"type": "thinking", "thinking": "</think>"}])}, 400, "the role 'assistant'"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, 400, "needs the tool's name"),
        ({"container": "c"}, 400, "stores nothing"),
        ({"n": 2}, 400, "one reply"),
    ],
)
def test_a_refusal_has_anthropic_s_shape_and_names_the_cause(server, fields, status, says):
    response = server.http.post("/v1/messages", json=ASK | fields | {"stream": True})
    error = ErrorResponse.model_validate(response.json(), strict=True).error
    assert response.status_code == status and says in error.message


def test_an_overflow_has_anthropic_s_words_and_numbers(messages):
    ask = {"model": "default", "messages": user("word " * 2100)}
    size = messages.count_tokens(**ask).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        messages.create(**ask, max_tokens=1)
    assert refusal.value.body["error"]["message"].startswith(
        f"prompt is too long: {size} tokens > 2047 maximum"
    )


def test_an_error_in_a_stream_raises(messages):
    stream = messages.create(**ASK, stream=True, extra_body=dialects.DEAD_END)
    with pytest.raises(anthropic.APIStatusError, match="no token can continue"):
        list(stream)
