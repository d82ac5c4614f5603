"""The body of Anthropic's /v1/messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from fastdeploy_lite.entrypoints.dialects import translation
from fastdeploy_lite.entrypoints.dialects.anthropic.tools import (
    Tool,
    ToolChange,
    ToolChoice,
    ToolReference,
    tool_fields,
)
from fastdeploy_lite.entrypoints.dialects.translation import DialectRequest, Turn
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.input.messages import text_part
from fastdeploy_lite.sampling_params import Budget, Fields

# Claude Code begins its system prompt with this line, which differs in each request, so nothing after it
# would be found in the prefix cache. It is meant for the server and not for the model.
BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
BLOCK_ROLES = {"tool_result": "user"} | dict.fromkeys(
    ("thinking", "redacted_thinking", "tool_use"), "assistant"
)
THINKING_PREFIXES = ("thinking", "reasoning", "enable_thinking")


class Text(Fields):
    type: Literal["text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class Base64Source(Fields):
    type: Literal["base64"]
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Fields):
    type: Literal["url"]
    url: str


class Image(Fields):
    type: Literal["image"]
    source: Base64Source | UrlSource = Field(discriminator="type")

    def part(self) -> Json:
        return translation.image_part(self.source.url)


class Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Fields):
    type: Literal["tool_use"]
    id: str
    name: str = Field(min_length=1)
    input: Json


def _text_or(blocks: Any) -> BeforeValidator:
    return BeforeValidator(
        lambda given: [text_part(given)] if isinstance(given, str) else given, str | blocks
    )


_Shown = Annotated[
    list[Annotated[Text | Image | ToolReference, Field(discriminator="type")]], Field(fail_fast=True)
]


class ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Shown, _text_or(_Shown)] = Field([])
    is_error: bool = False


Block = Annotated[Text | Image | Thinking | ToolUse | ToolResult | ToolChange, Field(discriminator="type")]


class InputMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], Field(fail_fast=True), _text_or(list[Block])]

    @model_validator(mode="after")
    def _check_roles(self) -> "InputMessage":
        """Otherwise a user's text would reach the template as the assistant's, whose markers count."""
        for block in self.content:
            if (owner := BLOCK_ROLES.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block needs the role {owner!r}")
        return self

    def turns(self) -> list[Turn]:
        return [turn for block in self.content for turn in self._turns(block)] or [Turn(self.role)]

    def tool_changes(self) -> Iterator[ToolChange | ToolReference]:
        for block in self.content:
            if isinstance(block, ToolChange):
                yield block
            elif isinstance(block, ToolResult):
                yield from (each for each in block.content if isinstance(each, ToolReference))

    def _turns(self, block: Block) -> list[Turn]:
        match block:
            case Thinking():
                return [Turn("assistant", thoughts=[block.thinking])]
            case ToolUse():
                return [translation.call_turn(block.id, block.name, block.input)]
            case ToolResult():
                notice = [text_part("The call failed.")] if block.is_error else []
                parts = [each.part() for each in block.content]
                return [Turn("tool", notice + parts, tool_call_id=block.tool_use_id)]
        return [Turn(self.role, [block.part()])]


class ThinkingConfig(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None
    display: str | None = None


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class MessagesRequest(DialectRequest):
    REFUSED: ClassVar[dict[str, str]] = DialectRequest.REFUSED | {
        "container": "This server stores nothing for this route, and runs no code.",
        "mcp_servers": "This server runs no tools. List them in tools, and run them in the client.",
    }

    messages: list[InputMessage] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Text], Field(fail_fast=True), _text_or(list[Text])] = Field([])
    stop_sequences: list[str] | None = Field(None, fail_fast=True)
    thinking: ThinkingConfig | None = None
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the older name of output_config.format

    def _chat_fields(self) -> Json:
        texts = (BILLING_LINE.sub("", block.text) for block in self.system)
        system = [Turn("system", [text_part(text)]) for text in texts if text]
        turns = translation.merged(system + [turn for message in self.messages for turn in message.turns()])
        changes = [change for message in self.messages for change in message.tool_changes()]
        shape = self.output_config.format or self.output_format
        wants_thinking = True if self.thinking and self.thinking.type != "disabled" else None
        return {
            "messages": [turn.message() for turn in turns],
            "continue_final_message": any(
                turn.role == "assistant" and not turn.tool_calls for turn in turns[-1:]
            ),
            "stop": self.stop_sequences,
            "thinking": self._thinking(),
            "enable_thinking": getattr(self, "enable_thinking", wants_thinking),
            "reasoning_effort": self.output_config.effort,
            **tool_fields(self.tools, changes, self.tool_choice),
            "response_format": shape and translation.schema_format(shape.json_schema),
        }

    def _thinking(self) -> Json | None:
        """Off unless a field asks for it: Anthropic's clients otherwise take the first block for text."""
        if self.thinking:
            return self.thinking.model_dump()
        nested = [getattr(self, name, None) for name in ("chat_template_kwargs", "custom_params")]
        names = self.model_fields_set.union(*(each for each in nested if isinstance(each, dict)))
        asked = self.output_config.effort or any(name.startswith(THINKING_PREFIXES) for name in names)
        return None if asked else {"type": "disabled"}
