"""What is common to turning another dialect's request into a chat request."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import Discriminator, Field
from pydantic_core import to_json

from fastdeploy_lite.entrypoints.completions import protocol
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.sampling_params import Fields

NO_LOGPROBS = "Log-probabilities are returned only by /v1/chat/completions and /v1/completions."


@dataclass(slots=True)
class Turn:
    """A chat message, or a piece of one."""

    role: str
    content: list[Json] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    tool_call_id: str | None = None

    def message(self) -> Json:
        return {
            "role": self.role,
            "content": self.content,
            "reasoning_content": "\n".join(self.thoughts) or None,
            "tool_calls": self.tool_calls or None,
            "tool_call_id": self.tool_call_id,
        }


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": url}


def call_turn(call_id: str, name: str, arguments: Any) -> Turn:
    return Turn("assistant", tool_calls=[{"id": call_id, "function": {"name": name, "arguments": arguments}}])


def merged(pieces: Iterable[Turn]) -> list[Turn]:
    """Neighbours of one role become one message."""
    turns: list[Turn] = []
    for piece in pieces:
        if not turns or piece.role != turns[-1].role or piece.role == "tool":
            turns.append(piece)
            continue
        turns[-1].content += piece.content
        turns[-1].thoughts += piece.thoughts
        turns[-1].tool_calls += piece.tool_calls
    return turns


def schema_format(schema: Json, description: str | None = None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, "description": description}}


class NamedTool(Fields):
    name: str = Field(min_length=1)
    description: str | None = None


def chat_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": _without_nulls(function)}


def by_tool_type(served: tuple[str, ...], hosted: tuple[str, ...]) -> Discriminator:
    """Tags a tool with its type, or as "hosted". A hosted type's name goes on with a version."""

    def tag(tool: Any) -> str | None:
        kind = tool.get("type") or served[0] if isinstance(tool, dict) else getattr(tool, "type", None)
        if isinstance(kind, str) and kind.startswith(hosted):
            return "hosted"
        return kind if kind in served else None

    message = f"a tool's type must be {' or '.join(map(repr, served))}. Describe this one in that way"
    return Discriminator(tag, custom_error_type="tool_type", custom_error_message=message)


def hosted_demanded() -> RequestError:
    message = "tool_choice demands a hosted tool, and this server runs none. Offer one that the client runs."
    return RequestError(message, "tool_choice")


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


class DialectRequest(protocol.GenerationRequest):
    """The fields that a subclass declares are translated. All others reach the chat request as they are."""

    # Fields that cannot be honoured, and why.
    REFUSED: ClassVar[dict[str, str]] = {"logprobs": NO_LOGPROBS, "top_logprobs": NO_LOGPROBS}

    def as_chat(self) -> protocol.ChatRequest:
        for name, reason in self.REFUSED.items():
            if getattr(self, name, None):
                raise RequestError(f"{name} is not supported. {reason}", name)
        if self.n != 1:
            raise RequestError("This route gives one reply. Leave n out, or use /v1/chat/completions.", "n")
        own = type(self).model_fields.keys() - protocol.GenerationRequest.model_fields.keys()
        shared = {name: value for name, value in self if name in self.model_fields_set and name not in own}
        body = to_json(shared | _without_nulls(self._chat_fields()), inf_nan_mode="strings")
        return protocol.parse(protocol.ChatRequest, body)

    @abstractmethod
    def _chat_fields(self) -> Json: ...
