"""What a conversation's tools ask of the reply."""

from typing import NamedTuple

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.conversation import Conversation
from fastdeploy_lite.request import CALL_START, Constraint, ConstraintKind, Vocabulary


class ToolUse(NamedTuple):
    calls: Constraint | None = None
    required: bool = False
    banned: tuple[int, ...] = ()


def tool_use(conversation: Conversation, vocabulary: Vocabulary) -> ToolUse:
    functions = [tool["function"] for tool in conversation.tools]
    choice, parallel = conversation.tool_choice, conversation.parallel_tool_calls
    if choice == "none":
        return ToolUse(banned=vocabulary.call_ids[:1] if functions else ())
    if choice == "auto" and not functions:
        return ToolUse()
    if choice == "auto" and not vocabulary.call_ids:
        message = f"This model has no {CALL_START} token. Set tool_choice to 'required' or to one tool."
        raise RequestError(message, "tool_choice")
    if not isinstance(choice, str):
        functions, parallel = [each for each in functions if each["name"] == choice.function.name], False
    if not functions:
        raise RequestError("tool_choice asks for a tool that is not in tools.", "tool_choice")
    # Without descriptions, so that tools which differ only in those share a grammar.
    needed = [{name: each.get(name) for name in ("name", "parameters", "strict")} for each in functions]
    calls = Constraint.of(ConstraintKind.TOOL_CALLS, {"functions": needed, "parallel": parallel}, "tools")
    return ToolUse(calls, required=choice != "auto")
