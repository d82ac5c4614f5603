"""Chat messages as clients send them."""

from typing import Any, Literal

from pydantic import Field, field_validator

from fastdeploy_lite.sampling_params import Fields

TEXT_PARTS = ("text", "input_text", "output_text")


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        return "\n".join(map(_part_text, content)) if isinstance(content, list) else content


def _part_text(part: Any) -> str:
    if isinstance(part, dict):
        kind = part.get("type", "text")
        if kind not in (*TEXT_PARTS, "refusal"):
            raise ValueError(f"has a part of type {str(kind)[:40]!r}, but this model reads only text")
        part = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(part, str):
        raise ValueError('has a part that is not like {"type": "text", "text": "..."}')
    return part


class Conversation(Fields):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
