"""The Responses API's kinds of tool, as the plain functions that a model knows."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, Tag

from fastdeploy_lite.entrypoints.dialects.translation import (
    NamedTool,
    by_tool_type,
    chat_tool,
    hosted_demanded,
)
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.sampling_params import Fields

HOSTED = ("web_search", "file_search", "tool_search", "code_interpreter", "image_generation", "mcp")
CUSTOM_ARGUMENT = "input"
LEADING_FLAGS = re.compile(r"(?:\(\?[a-z]+\))*")


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class FunctionTool(NamedTool):
    type: Literal["function"]
    parameters: Json | None = None
    strict: bool | None = None

    def as_function(self, name: str, description: str | None) -> Json:
        return chat_tool(name, description, self.parameters, self.strict)


class FreeText(Fields):
    type: Literal["text"]

    def keywords(self) -> Json:
        return {}


class GrammarText(Fields):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str

    def keywords(self) -> Json:
        if self.syntax == "lark":
            return {"description": f"A text that follows this Lark grammar:\n{self.definition}"}
        rest = LEADING_FLAGS.sub("", self.definition, count=1)
        return {"pattern": f"{self.definition.removesuffix(rest)}^(?:{rest})$"}


class CustomTool(NamedTool):
    """It takes one text. A model knows only calls in JSON, so it is shown a function of one string."""

    type: Literal["custom"]
    format: FreeText | GrammarText = Field(FreeText(type="text"), discriminator="type")

    def as_function(self, name: str, description: str | None) -> Json:
        properties = {CUSTOM_ARGUMENT: {"type": "string", **self.format.keywords()}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return chat_tool(name, description, parameters, strict=True)


class Namespace(NamedTool):
    type: Literal["namespace"]
    description: str = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]] = Field(fail_fast=True)


class HostedTool(Fields):
    type: str = Field(pattern=f"^({'|'.join(HOSTED)})")


Tool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[HostedTool, Tag("hosted")],
    by_tool_type(("function", "custom", "namespace"), HOSTED),
]


class Chosen(Fields):
    type: str
    name: str | None = None
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Chosen] = Field(fail_fast=True)


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | AllowedTools | Chosen, Field(union_mode="left_to_right")
]


class Target(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None
    is_custom: bool


def _flattened(tools: list[Tool]) -> Iterator[tuple[Target, Json]]:
    for tool in tools:
        if isinstance(tool, HostedTool):
            continue
        group = tool if isinstance(tool, Namespace) else None
        namespace = group.name if group else None
        for place, each in enumerate(tool.tools if isinstance(tool, Namespace) else [tool]):
            description = each.description
            # Once, since it can be an MCP server's whole manual.
            if group and group.description and place == 0:
                description = (
                    f"{description or ''}\nAbout the {namespace} tools: {group.description}".lstrip()
                )
            target = Target(each.name, namespace, isinstance(each, CustomTool))
            yield target, each.as_function(full_name(namespace, each.name), description)


class Toolbox:
    def __init__(self, declared: list[Tool], added: list[Tool]) -> None:
        """A tool that the conversation adds replaces an earlier one of its name."""
        later = {target[:2]: (target, function) for target, function in _flattened(added)}
        tools = [*(each for each in _flattened(declared) if each[0][:2] not in later), *later.values()]
        self.chat_tools = [function for _, function in tools]
        self.targets = {function["function"]["name"]: target for target, function in tools}
        self._has_hosted = any(isinstance(tool, HostedTool) for tool in declared + added)
        # A choice may name a namespace, or one of its tools without it.
        self._by_namespace: dict[str | None, list[str]] = {}
        self._by_short_name: dict[str | None, list[str]] = {}
        for name, target in self.targets.items():
            self._by_namespace.setdefault(target.namespace or "", []).append(name)
            self._by_short_name.setdefault(target.name, []).append(name)

    def chat_choice(self, choice: ToolChoice) -> str | Json:
        if isinstance(choice, str):
            if choice == "required" and self._has_hosted and not self.targets:
                raise hosted_demanded()
            return choice
        mode, chosen = (
            (choice.mode, choice.tools) if isinstance(choice, AllowedTools) else ("required", [choice])
        )
        distinct = {(each.type, each.namespace, each.name): each for each in chosen}
        names = dict.fromkeys(name for each in distinct.values() for name in self._names(each))
        functions = [{"type": "function", "function": {"name": name}} for name in names]
        if not functions and mode == "auto":
            return "none"
        if chosen and not functions:
            raise hosted_demanded()
        if isinstance(choice, Chosen) and len(functions) == 1:
            return functions[0]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions}}

    def _names(self, chosen: Chosen) -> list[str]:
        if chosen.type.startswith(HOSTED):
            return []
        name = full_name(chosen.namespace, chosen.name or "")
        if chosen.type not in ("function", "custom", "namespace") or not chosen.name:
            problem = "must name a function, a custom tool or a namespace, or list allowed_tools in tools"
        elif chosen.type != "namespace" and name in self.targets:
            return [name]
        elif names := (self._by_namespace if chosen.type == "namespace" else self._by_short_name).get(name):
            return names
        else:
            problem = f"asks for {name[:200]!r}, which is not in tools"
        raise RequestError(f"tool_choice {problem}.", "tool_choice")
