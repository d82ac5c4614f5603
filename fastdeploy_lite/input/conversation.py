"""Chat messages as clients send them."""

from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidatorFunctionWrapHandler, field_validator, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import from_json

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.json_text import check_size
from fastdeploy_lite.sampling_params import Fields

MAX_TOOLS = 512


class Function(Fields):
    name: str = Field(min_length=1, max_length=256)


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Fields):
    """The prompt keeps every tool, and so its place in the prefix cache."""

    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class FunctionDefinition(Function):
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(NamedTool):
    function: FunctionDefinition


_TOOLS = TypeAdapter(list[Tool])


class FunctionCall(Function):
    arguments: Any = Field(default_factory=dict)


class PastCall(NamedTool):
    id: str | None = None
    function: FunctionCall


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    # Each URL, after its place in `content`.
    images: SkipJsonSchema[list[tuple[int, str]]] = Field(default_factory=list, exclude=True)
    is_attachment: SkipJsonSchema[bool] = Field(False, exclude=True)  # it carries the images of tool results
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Annotated[list[PastCall], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, Any]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return _read_parts(content).text if isinstance(content, list) else content

    @model_validator(mode="before")
    @classmethod
    def _find_images_and_thoughts(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        parts = _Parts("", [], "")
        with suppress(ValueError):  # _join_parts reports it, under the field's name
            parts = _read_parts(given["content"]) if isinstance(given.get("content"), list) else parts
        if parts.images and given.get("role") not in ("user", "tool"):
            raise ValueError("only a user message or a tool's result may have images")
        if parts.thoughts and given.get("role") != "assistant":
            raise ValueError("only an assistant message may have thinking")
        thoughts = given.get("reasoning_content") or parts.thoughts or None
        return given | {"images": parts.images, "is_attachment": False, "reasoning_content": thoughts}


class _Parts(NamedTuple):
    text: str
    images: list[tuple[int, str]]
    thoughts: str


def _read_parts(parts: list[Any]) -> _Parts:
    pieces, images, thoughts, length, separator = [], [], [], 0, ""
    for part in parts:
        match part:
            case {"type": "thinking", "thinking": list(inner)}:  # Mistral's
                thoughts.append(_read_parts(inner).text)
            case {"type": "thinking", "thinking": str(text)} | {
                "type": "thinking" | "reasoning",
                "text": str(text),
            }:
                thoughts.append(text)
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                images.append((length, url))
                separator = ""
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                pieces.append(separator + text)
                length, separator = length + len(pieces[-1]), "\n"
            case {"type": "video_url" | "video"}:
                raise ValueError("video is not implemented. Send some of its frames as images")
            case _:
                raise ValueError(
                    'a part must be {"type": "text", "text"} or {"type": "image_url", "image_url": {"url"}}'
                )
    return _Parts("".join(pieces), images, "\n".join(thoughts))


class ThinkingSwitch(Fields):
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None

    def wants_thinking(self) -> bool | None:
        asked = self.chat_template_kwargs.get("enable_thinking")
        if asked is None:
            return self.enable_thinking
        if not isinstance(asked, bool):
            raise RequestError(
                "enable_thinking must be true or false.", "chat_template_kwargs.enable_thinking"
            )
        if self.enable_thinking not in (None, asked):
            raise RequestError(
                "enable_thinking is given twice, and differently. Send one.", "enable_thinking"
            )
        return asked


class Conversation(ThinkingSwitch):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    tools: list[dict[str, Any]] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    schema_in_prompt: bool | None = None  # None: the server's default
    truncation: Literal["auto", "disabled"] = "disabled"

    @property
    def tool_mode(self) -> str:
        """auto, none or required."""
        if isinstance(choice := self.tool_choice, AllowedTools):
            subset = choice.allowed_tools
            return "none" if subset.mode == "auto" and not subset.tools else subset.mode
        return choice if isinstance(choice, str) else "required"

    @field_validator("tools", mode="wrap", json_schema_input_type=list[Tool])
    @classmethod
    def _check_tools(cls, given: Any, check: ValidatorFunctionWrapHandler) -> Any:
        """They stay as they were sent, because templates print them."""
        tools = check(given)
        names = [tool.function.name for tool in _TOOLS.validate_python(tools)]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        return tools

    @field_validator("messages")
    @classmethod
    def _attach_images_of_results(cls, messages: list[Message]) -> list[Message]:
        """Templates show images only in a user's message, so one follows the results that have any."""
        attached = []
        for is_result, group in groupby(messages, lambda message: message.role == "tool"):
            run = list(group)
            images = [(0, url) for message in run for _, url in message.images] if is_result else []
            attached += [message.model_copy(update={"images": []}) for message in run] if images else run
            if images:
                attached.append(
                    Message(role="user").model_copy(update={"images": images, "is_attachment": True})
                )
        return attached

    @field_validator("messages")
    @classmethod
    def _parse_arguments(cls, messages: list[Message]) -> list[Message]:
        """Clients send text, and templates expect an object. A call that was cut short stays text."""
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        unparsed = [call for call in calls if isinstance(call.arguments, str)]
        check_size([call.arguments.encode() for call in unparsed], "the text of the tool calls")
        for call in unparsed:
            with suppress(ValueError):
                call.arguments = from_json(call.arguments or "{}")
        return messages
