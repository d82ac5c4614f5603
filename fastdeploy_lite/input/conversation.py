"""Chat messages as clients send them."""

from contextlib import suppress
from typing import Any, Literal

from pydantic import Field, TypeAdapter, field_validator
from pydantic_core import from_json

from fastdeploy_lite.sampling_params import Fields

TEXT_PARTS = ("text", "input_text", "output_text")


MAX_TOOLS = 512


class Function(Fields):
    name: str = Field(min_length=1, max_length=256)


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class FunctionDefinition(Function):
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(NamedTool):
    function: FunctionDefinition


_TOOLS = TypeAdapter(list[Tool])


class FunctionCall(Function):
    arguments: Any = Field(default_factory=dict)

    @field_validator("arguments")
    @classmethod
    def _parse(cls, arguments: Any) -> Any:
        """Clients send text, and templates expect an object. A call that was cut short stays text."""
        with suppress(ValueError, TypeError):
            return from_json(arguments or "{}")
        return arguments


class PastCall(NamedTool):
    id: str | None = None
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: Any) -> str:
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if kind not in (*TEXT_PARTS, "refusal"):
            raise ValueError(f"has a part of type {str(kind)[:40]!r}, but this model reads only text")
        part = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(part, str):
        raise ValueError('has a part that is not like {"type": "text", "text": "..."}')
    return part


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """They stay as they were sent, because templates print them."""
        names = [tool.function.name for tool in _TOOLS.validate_python(tools)]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        return tools
