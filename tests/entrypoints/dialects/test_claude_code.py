"""What Claude Code adds to a /v1/messages request."""

import pytest

from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from tests.support.dialects import CITY
from tests.support.server import user

RULES = " ".join(f"Rule {number}: keep answers short." for number in range(30))
SEARCH = {"name": "search", "input_schema": CITY}
LATER = {"name": "later", "input_schema": CITY, "defer_loading": True}
FOUND = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "search", "input": {}}]},
    *user(
        [
            {
                "type": "tool_result",
                "tool_use_id": "a",
                "content": [{"type": "tool_reference", "tool_name": "later"}],
            }
        ]
    ),
]


def change(kind, tool):
    tool = (
        {"type": "tool_reference", "name": tool}
        if isinstance(tool, str)
        else {"type": "tool_definition", "definition": tool}
    )
    return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}


def test_the_billing_line_does_not_reach_the_prompt(server):
    def usage(system):
        body = {"system": system, "messages": user("Say hi."), "max_tokens": 1}
        usage = server.http.post("/v1/messages?beta=true", json=body).json()["usage"]
        return usage["input_tokens"], usage["cache_read_input_tokens"]

    line, length = "x-anthropic-billing-header: cc_version=2.1.0; cch={};", sum(usage(RULES))
    for system in (
        [{"type": "text", "text": text} for text in (line.format(1), RULES)],
        f"{line.format(2)}\n{RULES}",
    ):
        new, cached = usage(system)
        assert new + cached == length and new <= 16


@pytest.mark.parametrize(
    ("later", "more_tools", "offered", "last_text"),
    [
        ([], [], "search", "Hi"),
        ([], [{"type": "web_search_20250305", "name": "web_search"}], "search", "Hi"),
        ([], [{"type": "tool_search_tool_regex_20251119", "name": "find"}], "search later", "Hi"),
        (FOUND, [], "search later", "The tool later is now available."),
        ([change("addition", "later")], [], "search later", "The tool later is now available."),
        ([change("addition", "unknown")], [], "search", "The tool unknown is now available."),
        ([change("addition", LATER | {"name": "new"})], [], "search new", "The tool new is now available."),
        ([*FOUND, change("removal", "search")], [], "later", "The tool search is no longer available."),
    ],
)
def test_the_model_is_offered_the_tools_that_the_conversation_has_loaded(
    later, more_tools, offered, last_text
):
    chat = MessagesRequest(messages=[*user("Hi"), *later], tools=[SEARCH, LATER, *more_tools]).as_chat()
    assert [tool["function"]["name"] for tool in chat.tools] == offered.split()
    assert chat.messages[-1].content == last_text


@pytest.mark.parametrize(("name", "status"), [("later", 200), ("<|im_end|>", 400)])
def test_a_tool_s_name_cannot_bring_a_marker_into_a_system_message(server, name, status):
    body = {"messages": [*user("Hi"), change("addition", name)], "max_tokens": 1}
    assert server.http.post("/v1/messages", json=body).status_code == status
