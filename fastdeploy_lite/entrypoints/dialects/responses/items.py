"""The items of a Responses conversation, and the chat turns that each stands for."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from fastdeploy_lite.entrypoints.dialects import translation
from fastdeploy_lite.entrypoints.dialects.responses.tools import CUSTOM_ARGUMENT, Tool, full_name
from fastdeploy_lite.entrypoints.dialects.translation import Turn
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.input.messages import text_part
from fastdeploy_lite.sampling_params import Fields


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


def _as_parts(given: Any) -> Any:
    if isinstance(given, list) and any(isinstance(part, dict) and part.get("file_id") for part in given):
        raise ValueError("this server stores no files that an id could refer to. Send the content itself")
    return [text_part(given)] if isinstance(given, str) else given


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts, str | list[Part])]


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts

    def turns(self) -> list[Turn]:
        return [Turn(self.role.replace("developer", "system"), [each.part() for each in self.content])]


class AgentMessageItem(Fields):
    """From one of Codex's agents to another. The text itself says who wrote it."""

    type: Literal["agent_message"]
    content: Parts

    def turns(self) -> list[Turn]:
        return [Turn("user", [each.part() for each in self.content])]


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: list[TextPart] = Field([], fail_fast=True)
    summary: list[TextPart] = Field([], fail_fast=True)

    def turns(self) -> list[Turn]:
        return [Turn("assistant", thoughts=[each.text for each in self.content or self.summary])]


class _Call(Fields):
    call_id: str
    name: str = Field(min_length=1)
    namespace: str | None = None

    def _turns(self, arguments: Any) -> list[Turn]:
        return [translation.call_turn(self.call_id, full_name(self.namespace, self.name), arguments)]


class CallItem(_Call):
    type: Literal["function_call"]
    arguments: str

    def turns(self) -> list[Turn]:
        return self._turns(self.arguments)


class CustomCallItem(_Call):
    type: Literal["custom_tool_call"]
    input: str

    def turns(self) -> list[Turn]:
        return self._turns({CUSTOM_ARGUMENT: self.input})


class CallOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: Parts

    def turns(self) -> list[Turn]:
        return [Turn("tool", [each.part() for each in self.output], tool_call_id=self.call_id)]


class ToolsItem(Fields):
    type: Literal["additional_tools"]
    tools: list[Tool] = Field(fail_fast=True)

    def turns(self) -> list[Turn]:
        """Its tools join the request's, since a template has one place for them."""
        return []


class ItemReference(Fields):
    type: Literal["item_reference"] = "item_reference"
    id: str

    def turns(self) -> list[Turn]:
        raise AssertionError("a reference is replaced by its item before the request is translated")


def _typed(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    is_reference = "id" in item and not item.keys() & {"role", "content"}
    return item | {"type": "item_reference" if is_reference else "message"}


_AnyItem = (
    MessageItem
    | AgentMessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | CallOutputItem
    | ToolsItem
    | ItemReference
)
Item = Annotated[_AnyItem, Field(discriminator="type"), BeforeValidator(_typed, _AnyItem)]
