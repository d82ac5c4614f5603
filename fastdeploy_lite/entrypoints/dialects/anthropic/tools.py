"""Anthropic's tools, and the blocks that add or withdraw one in the course of a conversation."""

from typing import Annotated, Literal

from pydantic import Field, Tag, model_validator

from fastdeploy_lite.entrypoints.dialects.translation import (
    NamedTool,
    by_tool_type,
    chat_tool,
    hosted_demanded,
)
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.input.messages import text_part
from fastdeploy_lite.sampling_params import Fields

CHAT_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
HOSTED_SEARCH = "tool_search_tool"
HOSTED = ("web_search", "web_fetch", "code_execution", "advisor", HOSTED_SEARCH)
# A change's notice can be in a system message, where a marker in the name would count as one.
PlainName = Annotated[str, Field(pattern=r"^[\w.:-]+$", max_length=256)]


class ClientTool(NamedTool):
    type: Literal["custom"] = "custom"
    input_schema: Json
    strict: bool | None = None
    defer_loading: bool = False


class HostedTool(Fields):
    type: str = Field(pattern=f"^({'|'.join(HOSTED)})")
    name: str = ""


Tool = Annotated[
    Annotated[ClientTool, Tag("custom")] | Annotated[HostedTool, Tag("hosted")],
    by_tool_type(("custom",), HOSTED),
]


def _notice(name: str, state: str = "now") -> Json:
    return text_part(f"The tool {name} is {state} available.")


class ToolReference(Fields):
    """In the result of the client's own search for tools."""

    type: Literal["tool_reference"]
    tool_name: str

    def part(self) -> Json:
        return _notice(self.tool_name)


class ByName(Fields):
    type: Literal["tool_reference"]
    name: PlainName


class InlineTool(ClientTool):
    name: PlainName


class ByDefinition(Fields):
    type: Literal["tool_definition"]
    definition: InlineTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Fields):
    type: Literal["tool_addition", "tool_removal"]
    tool: ByName | ByDefinition = Field(discriminator="type")

    def part(self) -> Json:
        return _notice(self.tool.name, "now" if self.type == "tool_addition" else "no longer")


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_name(self) -> "ToolChoice":
        if self.type == "tool" and not self.name:
            raise ValueError("the type 'tool' needs the tool's name")
        return self


def _offered(
    tools: list[Tool], changes: list[ToolChange | ToolReference], choice: ToolChoice
) -> list[ClientTool]:
    """Those that the model may call when the conversation has reached its end."""
    inline: dict[str, ClientTool] = {}
    is_offered = {choice.name: True}
    for change in changes:
        if isinstance(change, ToolReference):
            is_offered[change.tool_name] = True
            continue
        is_offered[change.tool.name] = change.type == "tool_addition"
        if isinstance(change.tool, ByDefinition):
            inline[change.tool.name] = change.tool.definition
    declared = [tool for tool in tools if isinstance(tool, ClientTool) and tool.name not in inline]
    # The hosted search is left out, so nothing else would ever load the deferred tools.
    shows_all = any(tool.type.startswith(HOSTED_SEARCH) for tool in tools)
    return [
        tool
        for tool in (*declared, *inline.values())
        if is_offered.get(tool.name, shows_all or not tool.defer_loading)
    ]


def tool_fields(tools: list[Tool], changes: list[ToolChange | ToolReference], choice: ToolChoice) -> Json:
    """Those of the chat request."""
    offered = _offered(tools, changes, choice)
    hosted = [tool.name for tool in tools if isinstance(tool, HostedTool)]
    if (choice.type == "tool" and choice.name in hosted) or (choice.type == "any" and hosted and not offered):
        raise hosted_demanded()
    return {
        "tools": [chat_tool(each.name, each.description, each.input_schema, each.strict) for each in offered],
        "tool_choice": CHAT_CHOICES.get(choice.type, {"function": {"name": choice.name}}),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
    }
