import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseErrorEvent, ResponseFailedEvent, ResponseStreamEvent
from pydantic import TypeAdapter
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support import dialects
from tests.support.dialects import CITY, EAGER, GREEDY, QUESTION, WEATHER, Sky
from tests.support.server import user

ASK = {"model": "default", "input": QUESTION, "max_output_tokens": 20}
THINK = {"reasoning_max_tokens": 5}
TOOLS = [{"type": "function", "parameters": CITY, **WEATHER}]
ONE_CALL = {"tools": TOOLS, "parallel_tool_calls": False, "max_output_tokens": 60}


def create(server, extra_body=GREEDY | THINK, **fields):
    raw = server.client.responses.with_raw_response.create(**ASK | fields, extra_body=extra_body)
    return Response.model_validate(raw.http_response.json(), strict=True)


def test_the_reply_is_that_of_chat_completions(server):
    turns = [{"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}, *user(QUESTION)]
    reply = create(server, GREEDY, input=turns, instructions="Be brief.", reasoning={"effort": "low"})
    history = [{"role": "system", "content": "Be brief.\nBe kind."}, *user(QUESTION)]
    chat = server.chat(history, max_tokens=20, reasoning_max_tokens=4, **GREEDY)
    (thinking, text), expected, usage = reply.output, chat.choices[0].message, reply.usage
    assert (thinking.content[0].text, reply.output_text) == (expected.reasoning_content, expected.content)
    assert (thinking.status, text.status, reply.status) == ("completed", "incomplete", "incomplete")
    assert (reply.incomplete_details.reason, reply.reasoning_end_reason) == ("max_output_tokens", "budget")
    assert (usage.input_tokens, usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    assert (usage.output_tokens_details.reasoning_tokens, reply.instructions) == (4, "Be brief.")


def part_events(name):
    inner = ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]
    return ["output_item.added", *inner, "output_item.done"]


CALL_EVENTS = [f"function_call_arguments.{stage}" for stage in ("delta", "done")]


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        (GREEDY, [*part_events("output_text"), "incomplete"]),
        (EAGER | ONE_CALL, ["output_item.added", *CALL_EVENTS, "output_item.done", "completed"]),
    ],
)
def test_the_events_have_the_official_types_and_add_up_to_the_reply(server, fields, answer):
    events = dialects.named_events(server, "/v1/responses", ASK | THINK | fields)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    types = (event["type"] for event in dialects.without_keep_alives(events))
    names = [name.removeprefix("response.") for name, _ in groupby(types)]
    assert names == ["created", "in_progress", *part_events("reasoning_text"), *answer]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))

    whole = server.http.post("/v1/responses", json=ASK | THINK | fields).json()
    for streamed, item in zip(events[-1]["response"]["output"], whole["output"], strict=True):
        pieces = [event.get("delta", "") for event in events if event.get("item_id") == streamed["id"]]
        assert "".join(pieces) == (item.get("arguments") or item["content"][0]["text"])


def test_the_helpers_parse_a_schema_after_thinking(server):
    fields = ASK | {"max_output_tokens": 60, "text_format": Sky, "extra_body": GREEDY | THINK}
    with server.client.responses.stream(**fields) as stream:
        streamed = stream.get_final_response()
    assert isinstance(streamed.output_parsed, Sky) and streamed.output[0].type == "reasoning"
    assert server.client.responses.parse(**fields).output_parsed == streamed.output_parsed


def test_a_call_and_its_result_make_the_prompt_that_chat_completions_does(server):
    with server.client.responses.stream(**ASK | ONE_CALL, extra_body=EAGER | THINK) as stream:
        thinking, call = stream.get_final_response().output
    assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Oslo", "Lima")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": f"Sleet{dialects.MARKERS}"}
    history = [*user(QUESTION), thinking, call, result]
    past_call = {"id": call.call_id, "function": {"name": "weather", "arguments": call.arguments}}
    chat = [
        *user(QUESTION),
        {"role": "assistant", "reasoning_content": thinking.content[0].text, "tool_calls": [past_call]},
        {"role": "tool", "tool_call_id": call.call_id, "content": result["output"]},
    ]
    count = server.client.responses.input_tokens.count(model="default", input=history, tools=TOOLS)
    assert count.input_tokens == len(dialects.chat_prompt(server, chat, tools=dialects.CHAT_TOOLS))
    expected = server.chat(chat, tools=dialects.CHAT_TOOLS, max_tokens=20, **GREEDY | THINK)
    assert create(server, input=history, tools=TOOLS).output_text == expected.choices[0].message.content


def test_a_named_tool_is_called(server):
    reply = create(server, **ONE_CALL, tool_choice={"type": "function", "name": "weather"})
    assert [item.type for item in reply.output] == ["reasoning", "function_call"]


def test_an_agent_library_sends_its_history_back(server):
    model = OpenAIResponsesModel(
        "default", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="none")
    )
    agent = Agent(
        model,
        output_type=Sky,
        model_settings={"max_tokens": 80, "extra_body": EAGER | THINK | {"parallel_tool_calls": False}},
    )
    first = agent.run_sync(QUESTION)
    assert isinstance(agent.run_sync("And now?", message_history=first.all_messages()).output, Sky)


@pytest.mark.parametrize(
    ("fields", "param", "says"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "'resp_1' was not found"),
        ({"conversation": "conv_1"}, "conversation", "Use previous_response_id"),
        ({"background": True}, "background", "only while its request is open"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input", "'1' was not found"),
        ({"input": []}, "input", "missing or empty"),
        (
            {"input": user([{"type": "input_image", "file_id": "1"}])},
            "input.0.message.content",
            "stores no files",
        ),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input", "only text"),
        ({"include": ["message.output_text.logprobs"]}, "include", "/v1/chat/completions"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must be"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 3}}}}, "text.format", "type"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_knows_it(server, fields, param, says):
    response = server.http.post("/v1/responses", json=ASK | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and says in error["message"]


def test_an_overflow_is_a_400_except_in_a_stream_for_codex(server):
    body, codex = ASK | {"input": "word " * 3000}, {"originator": "codex_cli_rs"}
    for stream, headers in ((True, {}), (False, codex)):
        response = server.http.post("/v1/responses", json=body | {"stream": stream}, headers=headers)
        error = response.json()["error"]
        assert (response.status_code, error["code"], error["param"]) == (
            400,
            "context_length_exceeded",
            "input",
        )
    assert "maximum context length is" in error["message"] and "prompt is too long" in error["message"]
    (event,) = dialects.named_events(server, "/v1/responses", body, headers=codex)
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", error["code"])


def test_truncation_drops_the_oldest_stored_turns(server):
    first = create(server, input="word " * 1100, instructions="Be brief.")
    later = {"input": "other " * 1100, "instructions": "Be brief."}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create(server, previous_response_id=first.id, **later)
    reply = create(server, previous_response_id=first.id, truncation="auto", **later)
    assert (reply.truncation, reply.usage.input_tokens) == (
        "auto",
        create(server, **later).usage.input_tokens,
    )


def test_a_waiting_stream_is_kept_alive_with_events(server):
    with server.client.responses.stream(**ASK | {"max_output_tokens": 2000}, extra_body=GREEDY) as stream:
        types = (event.type for event in stream)
        assert [next(types), next(types)] == ["response.created", "response.in_progress"]
        with server.paused():
            assert "response.in_progress" in types


def test_an_error_in_a_stream_raises(server):
    fields = dialects.DEAD_END | {"reasoning_max_tokens": 0}
    *_, error, failed = dialects.named_events(server, "/v1/responses", ASK | fields)
    message = ResponseErrorEvent.model_validate(error).message
    response = ResponseFailedEvent.model_validate(failed).response
    assert (response.status, response.error.message) == ("failed", message)
    stream = server.client.responses.create(**ASK, stream=True, extra_body=fields)
    with pytest.raises(openai.APIError, match="no token can continue"):
        list(stream)
