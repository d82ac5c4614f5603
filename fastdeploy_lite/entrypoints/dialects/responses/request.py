"""The body of OpenAI's /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from fastdeploy_lite.entrypoints.dialects import translation
from fastdeploy_lite.entrypoints.dialects.translation import DialectRequest, FunctionTool, Turn
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.input.messages import text_part
from fastdeploy_lite.sampling_params import Budget, Count, Effort, Fields


class TextPart(Fields):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str

    def part(self) -> Json:
        return text_part(self.text)


class RefusalPart(Fields):
    type: Literal["refusal"]
    refusal: str

    def part(self) -> Json:
        return text_part(self.refusal)


class ImagePart(Fields):
    type: Literal["input_image"]
    image_url: str

    def part(self) -> Json:
        return translation.image_part(self.image_url)


def _check_stateless(given: Any) -> None:
    if isinstance(given, dict) and (given.get("file_id") or given.get("type") == "item_reference"):
        raise ValueError("this server stores nothing that an id could refer to. Send the content itself")


def _as_parts(given: Any) -> Any:
    for part in given if isinstance(given, list) else ():
        _check_stateless(part)
    return [text_part(given)] if isinstance(given, str) else given


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts, str | list[Part])]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def turns(self) -> list[Turn]:
        return [Turn(self.role.replace("developer", "system"), [each.part() for each in self.content])]


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: list[TextPart] = Field([], fail_fast=True)
    summary: list[TextPart] = Field([], fail_fast=True)

    def turns(self) -> list[Turn]:
        return [Turn("assistant", thoughts=[each.text for each in self.content or self.summary])]


class CallItem(Fields):
    type: Literal["function_call"]
    call_id: str
    name: str = Field(min_length=1)
    arguments: str

    def turns(self) -> list[Turn]:
        return [translation.call_turn(self.call_id, self.name, self.arguments)]


class CallOutputItem(Fields):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Parts

    def turns(self) -> list[Turn]:
        return translation.result_turns(self.call_id, [each.part() for each in self.output])


def _typed(item: Any) -> Any:
    _check_stateless(item)
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


_AnyItem = MessageItem | ReasoningItem | CallItem | CallOutputItem
Item = Annotated[_AnyItem, Field(discriminator="type"), BeforeValidator(_typed, _AnyItem)]


class FunctionChoice(Fields):
    type: Literal["function"]
    name: str


class ResponsesTool(FunctionTool):
    type: Literal["function"]
    parameters: Json | None = None


class ReasoningConfig(Fields):
    model_config = ConfigDict(extra="allow")

    effort: Literal[Effort, "max"] | None = None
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
    REFUSED: ClassVar[dict[str, str]] = DialectRequest.REFUSED | dict.fromkeys(
        ("previous_response_id", "conversation", "prompt", "background"), translation.STATELESS
    )

    input: Annotated[
        list[Item], Field(min_length=1, fail_fast=True), BeforeValidator(_as_items, str | list[Item])
    ]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    tools: list[ResponsesTool] = Field([], fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = Field([], fail_fast=True)
    metadata: dict[str, str] = Field({}, fail_fast=True)

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if "message.output_text.logprobs" in include:
            raise ValueError(translation.NO_LOGPROBS.removesuffix("."))
        return include

    def _chat_fields(self) -> Json:
        system = [Turn("system", [text_part(self.instructions)])] if self.instructions else []
        turns = translation.merged(system + [turn for item in self.input for turn in item.turns()])
        choice = self.tool_choice
        return {
            "messages": [turn.message() for turn in turns],
            "max_tokens": self.max_output_tokens,
            "reasoning": dict(self.reasoning) | {"effort": translation.chat_effort(self.reasoning.effort)},
            "tools": [tool.chat_tool(tool.parameters) for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format and self.text.format.response_format(),
        }
