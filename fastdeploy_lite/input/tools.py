"""What a conversation's tools ask of the reply."""

from typing import NamedTuple

from msgspec import to_builtins

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.conversation import AllowedTools, Conversation, NamedTool
from fastdeploy_lite.input.served_model import ServedModel
from fastdeploy_lite.request import Constraint, ConstraintKind


class ToolUse(NamedTuple):
    calls: Constraint | None = None
    required: bool = False
    banned: tuple[int, ...] = ()


def tool_use(conversation: Conversation, model: ServedModel) -> ToolUse:
    form, opener = model.vocabulary.calls, model.vocabulary.call_opener_id
    functions = [tool["function"] for tool in conversation.tools]
    choice, mode, parallel = (
        conversation.tool_choice,
        conversation.tool_mode,
        conversation.parallel_tool_calls,
    )
    if mode == "none":
        return ToolUse(banned=(opener,) if functions and opener is not None else ())
    if choice == "auto" and not functions:
        return ToolUse()
    if mode == "auto" and not model.knows_calls:
        message = (
            f"This model has no {form.opener} token, and its template shows no calls. Set tool_choice to "
            "'required' or to one tool, or start the server with --tool-call-parser."
        )
        raise RequestError(message, "tool_choice")
    names = {each["name"] for each in functions}
    if isinstance(choice, NamedTool):
        names, parallel = {choice.function.name}, False
    elif isinstance(choice, AllowedTools):
        names = {tool.function.name for tool in choice.allowed_tools.tools}
    functions = [each for each in functions if each["name"] in names]
    if not 0 < len(names) == len(functions):
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    # Without descriptions, so that tools which differ only in those share a grammar.
    needed = [{name: each.get(name) for name in ("name", "parameters", "strict")} for each in functions]
    source = {"functions": needed, "parallel": parallel, "format": to_builtins(form)}
    calls = Constraint.of(ConstraintKind.TOOL_CALLS, source, "tools")
    return ToolUse(calls, required=mode == "required")
