"""Puts tools, calls and results into plain messages, for a template that would drop them."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.request import CALL_END, CALL_START

Json = dict[str, Any]

INSTRUCTIONS = f"""You can call these functions:
<tools>
{{}}
</tools>
To call one, write:
{CALL_START}
{{{{"name": "its name", "arguments": {{{{its arguments}}}}}}}}
{CALL_END}"""


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class ToolMessages:
    def __init__(self, render: Callable[..., str]) -> None:
        """Tries the template on a round trip, to see which parts of it come through."""
        call = {"type": "function", "id": "call12345", "function": {"name": "called_name", "arguments": {}}}
        tools = [
            {"type": "function", "function": {"name": "listed_name", "description": "", "parameters": {}}}
        ]
        user, assistant = (
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        )
        result = {"role": "tool", "content": "result_text", "tool_call_id": call["id"]}
        rendered = ""
        for messages in ([user], [user, assistant], [user, assistant, result]):
            with suppress(RequestError):
                rendered += render(messages, tools=tools)
        self._lists, self._calls, self._results = (
            text in rendered for text in ("listed_name", "called_name", "result_text")
        )

    def adapt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        messages = [self._adapt(message) for message in messages]
        if self._lists or not tools:
            return messages
        instructions = INSTRUCTIONS.format("\n".join(map(_dumps, tools)))
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": instructions}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instructions}"}, *messages[1:]]

    def _adapt(self, message: Json) -> Json:
        if message["role"] == "tool" and not self._results:
            return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if message.get("tool_calls") and not self._calls:
            calls = [
                f"{CALL_START}\n{_dumps(call['function'])}\n{CALL_END}" for call in message["tool_calls"]
            ]
            return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        return message
