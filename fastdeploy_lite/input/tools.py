"""What a conversation's tools ask of the reply."""

from typing import NamedTuple

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.conversation import AllowedTools, Conversation, NamedTool
from fastdeploy_lite.request import CALL_START, Constraint, ConstraintKind, Vocabulary


class ToolUse(NamedTuple):
    calls: Constraint | None = None
    required: bool = False
    banned: tuple[int, ...] = ()


def tool_use(conversation: Conversation, vocabulary: Vocabulary) -> ToolUse:
    functions = [tool["function"] for tool in conversation.tools]
    choice, mode, parallel = (
        conversation.tool_choice,
        conversation.tool_mode,
        conversation.parallel_tool_calls,
    )
    if mode == "none":
        return ToolUse(banned=vocabulary.call_ids[:1] if functions else ())
    if choice == "auto" and not functions:
        return ToolUse()
    if mode == "auto" and not vocabulary.call_ids:
        message = f"This model has no {CALL_START} token. Set tool_choice to 'required' or to one tool."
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
    calls = Constraint.of(ConstraintKind.TOOL_CALLS, {"functions": needed, "parallel": parallel}, "tools")
    return ToolUse(calls, required=mode == "required")
