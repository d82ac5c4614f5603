"""The body of OpenAI's /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from fastdeploy_lite.entrypoints.dialects import translation
from fastdeploy_lite.entrypoints.dialects.responses.items import Item, ToolsItem
from fastdeploy_lite.entrypoints.dialects.responses.tools import Tool, Toolbox, ToolChoice
from fastdeploy_lite.entrypoints.dialects.translation import DialectRequest, Turn
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.messages import text_part
from fastdeploy_lite.sampling_params import Budget, Count, Effort, Fields


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ReasoningConfig(Fields):
    model_config = ConfigDict(extra="allow")

    effort: Effort | None = None
    max_tokens: Budget | None = None


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    def response_format(self) -> Json:
        return {"type": self.type}


class SchemaFormat(Fields):
    model_config = ConfigDict(serialize_by_alias=True)

    type: Literal["json_schema"]
    name: str = "answer"
    description: str | None = None
    json_schema: Json = Field(alias="schema")

    def response_format(self) -> Json:
        return translation.schema_format(self.json_schema, self.description)


class TextConfig(Fields):
    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = None


class ResponsesRequest(DialectRequest):
    REFUSED: ClassVar[dict[str, str]] = DialectRequest.REFUSED | {
        "conversation": "Use previous_response_id, or send the whole conversation in input.",
        "prompt": "This server stores no prompts. Send the text in instructions.",
        "background": "A response runs only while its request is open. Use stream to follow a long one.",
    }

    input: Annotated[list[Item], Field(fail_fast=True), BeforeValidator(_as_items, str | list[Item])] = Field(
        []
    )
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, fail_fast=True)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError(translation.NO_LOGPROBS.removesuffix("."))
        return include

    def toolbox(self) -> Toolbox:
        added = [tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools]
        return Toolbox(self.tools, added)

    def _chat_fields(self) -> Json:
        if not self.input:
            raise RequestError("input is missing or empty. Send a text or a list of items.", "input")
        system = [Turn("system", [text_part(self.instructions)])] if self.instructions else []
        turns = translation.merged(system + [turn for item in self.input for turn in item.turns()])
        toolbox = self.toolbox()
        return {
            "messages": [turn.message() for turn in turns],
            "max_tokens": self.max_output_tokens,
            "reasoning": dict(self.reasoning),
            "truncation": self.truncation,
            "tools": toolbox.chat_tools,
            "tool_choice": toolbox.chat_choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format and self.text.format.response_format(),
        }
