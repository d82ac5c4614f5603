"""Tools in the shapes that Codex and the Agents SDK send."""

import json
import re
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from fastdeploy_lite.entrypoints.dialects.responses.custom_input import CustomInputReader
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from tests.support import dialects
from tests.support.dialects import CITY, EAGER, GREEDY, QUESTION, WEATHER
from tests.support.server import user

ASK = {"input": QUESTION, "max_output_tokens": 80, "parallel_tool_calls": False, "reasoning_max_tokens": 0}
FUNCTION = {"type": "function", "parameters": CITY, **WEATHER}
SEARCH = {"type": "web_search", "external_web_access": False}


def custom(definition, syntax="regex"):
    return {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": f"All of {name}", "tools": list(tools)}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


TEXT = '+ "é"\n\\ 🐟'
PATCH = custom(r'\+ "é"\n\\ 🐟')
TOOLS = [FUNCTION, namespace("sky", FUNCTION), namespace("files", PATCH), SEARCH]


def create(server, **fields):
    response = server.http.post("/v1/responses", json=ASK | fields)
    assert response.is_success, response.text
    return Response.model_validate(response.json(), strict=True)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ({"type": "function", "name": "weather"}, ("function_call", None, "weather")),
        ({"type": "function", "name": "weather", "namespace": "sky"}, ("function_call", "sky", "weather")),
        ({"type": "custom", "name": "patch"}, ("custom_tool_call", "files", "patch")),
        (
            allowed("required", {"type": "namespace", "name": "sky"}, SEARCH),
            ("function_call", "sky", "weather"),
        ),
        (allowed("auto", {"type": "custom", "name": "patch"}), ("custom_tool_call", "files", "patch")),
    ],
)
def test_a_call_comes_back_as_its_tool_was_declared(server, choice, expected):
    (call,) = create(server, tools=TOOLS, tool_choice=choice, **EAGER).output
    assert (call.type, call.namespace, call.name) == expected


def test_a_custom_tool_s_text_streams_without_its_json(server):
    events = dialects.named_events(server, "/v1/responses", ASK | EAGER | {"tools": [PATCH]})
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events, strict=True)
    events = dialects.without_keep_alives(events)
    names = [name.removeprefix("response.") for name, _ in groupby(event["type"] for event in events)]
    stages = [f"custom_tool_call_input.{stage}" for stage in ("delta", "done")]
    assert names[2:] == ["output_item.added", *stages, "output_item.done", "completed"]
    *_, done, item, completed = events
    assert (
        "".join(event.get("delta", "") for event in events) == done["input"] == item["item"]["input"] == TEXT
    )
    assert (events[2]["item"]["input"], completed["response"]["output"]) == ("", [item["item"]])


@given(st.text(), st.booleans(), st.sampled_from([None, 2]), st.integers(1, 7))
def test_a_custom_tool_s_text_may_be_cut_anywhere(text, escaped, indent, step):
    text += '🐟"\\u'
    arguments, reader = json.dumps({"input": text}, ensure_ascii=escaped, indent=indent), CustomInputReader()
    assert "".join(reader.feed(arguments[at : at + step]) for at in range(0, len(arguments), step)) == text


@pytest.mark.parametrize("regex", ["yes|no", "(?i)ye[s]|no"])
def test_a_regex_binds_the_whole_text(server, regex):
    (call,) = create(server, tools=[custom(regex)], **EAGER).output
    assert re.fullmatch(regex, call.input)


def test_the_model_is_shown_every_description_and_a_lark_grammar():
    tools = [namespace("sky", FUNCTION, custom("start: WORD", "lark")), SEARCH]
    weather, patch = (each["function"] for each in ResponsesRequest(input="Hi", tools=tools).as_chat().tools)
    assert (weather["name"], weather["description"]) == (
        "sky.weather",
        "A forecast\nAbout the sky tools: All of sky",
    )
    assert patch["parameters"]["properties"]["input"]["description"].endswith("\nstart: WORD")


def test_past_calls_reach_the_model_as_it_wrote_them():
    history = [
        {"type": "additional_tools", "role": "developer", "tools": [namespace("files", PATCH)]},
        *user(QUESTION),
        {"type": "custom_tool_call", "call_id": "a", "namespace": "files", "name": "patch", "input": TEXT},
        {"type": "function_call", "call_id": "b", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done."},
    ]
    chat = ResponsesRequest(input=history, tools=[FUNCTION]).as_chat()
    _, calls, result = chat.messages
    assert [tool["function"]["name"] for tool in chat.tools] == ["weather", "files.patch"]
    assert [(call.function.name, call.function.arguments) for call in calls.tool_calls] == [
        ("files.patch", {"input": TEXT}),
        ("sky.weather", {}),
    ]
    assert (result.role, result.tool_call_id, result.content) == ("tool", "a", "Done.")


def test_a_later_turn_of_codex_makes_the_prompt_that_chat_completions_does(server):
    def text(words, kind="input_text"):
        return [{"type": kind, "text": words}]

    call = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "weather", "arguments": "{}"}
    history = [
        {"type": "message", "id": "msg_1", "role": "developer", "content": text("Be brief.")},
        {"type": "agent_message", "author": "/root", "recipient": "/root/sky", "content": text(QUESTION)},
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": None},
        call | {"status": "completed"},
        {"type": "function_call_output", "id": "fco_1", "call_id": "a", "output": "Sleet"},
    ]
    own = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    own |= {"prompt_cache_key": "thread", "client_metadata": {"turn_id": "1"}, "max_output_tokens": 1}
    chat = [
        {"role": "system", "content": "Be brief."},
        *user(QUESTION),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "weather"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
    ]
    expected = server.chat(chat, tools=dialects.CHAT_TOOLS, max_tokens=1, reasoning_max_tokens=0).usage
    assert (
        create(server, input=history, tools=[FUNCTION, SEARCH], **own).usage.input_tokens
        == expected.prompt_tokens
    )


def test_a_hosted_tool_is_left_out(server):
    plain, hosted = (create(server, tools=tools, max_output_tokens=4, **GREEDY) for tools in ([], [SEARCH]))
    assert (hosted.usage.input_tokens, hosted.tools) == (plain.usage.input_tokens, [])
    reply = create(server, tools=TOOLS, tool_choice=allowed("auto", SEARCH), max_output_tokens=4, **EAGER)
    assert [item.type for item in reply.output] == ["message"]


@pytest.mark.parametrize(
    ("fields", "says"),
    [
        ({"tool_choice": {"type": "web_search"}}, "demands a hosted tool"),
        ({"tool_choice": allowed("required", SEARCH)}, "demands a hosted tool"),
        ({"tool_choice": "required", "tools": [SEARCH]}, "demands a hosted tool"),
        (
            {"tool_choice": allowed("auto", {"type": "function", "name": "snow"})},
            "'snow', which is not in tools",
        ),
        ({"tool_choice": {"type": "function"}}, "must name a function"),
        ({"tool_choice": "sometimes"}, "'auto', 'none' or 'required'"),
        ({"tools": [{"type": "local_shell"}]}, "tools.0: a tool's type must be 'function' or"),
        ({"tools": [{"type": ["function"]}]}, "tools.0: a tool's type must be 'function' or"),
        ({"tools": [{"type": "function"}]}, "name: Field required"),
        ({"tools": [namespace("sky", SEARCH)]}, "'function', 'custom'"),
        ({"tools": [namespace("sky", FUNCTION, FUNCTION)]}, "the same name"),
        ({"tools": [custom(r"(a)\1")]}, "in the parameters of patch"),
    ],
)
def test_a_refusal_names_the_cause(server, fields, says):
    response = server.http.post("/v1/responses", json=ASK | {"tools": TOOLS} | fields)
    assert response.status_code == 400 and says in response.json()["error"]["message"]
