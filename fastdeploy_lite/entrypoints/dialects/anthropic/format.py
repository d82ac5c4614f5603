"""Replies in the shapes of Anthropic's /v1/messages."""

from typing import Any

from pydantic_core import from_json

from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from fastdeploy_lite.entrypoints.dialects.blocks import Block, BlockFormat
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.entrypoints.serving.error_shapes import anthropic_error
from fastdeploy_lite.errors import RequestError

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
# The type of each kind of block's deltas, and the field that has their text.
DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# It is never checked, but some clients do not send back thinking whose signature is empty.
SIGNATURE = "unsigned"


class MessagesFormat(BlockFormat):
    ID_PREFIX = "msg_"

    def __init__(self, *common: Any, asked: MessagesRequest) -> None:
        super().__init__(*common)
        self._hides_thinking = bool(asked.thinking and asked.thinking.display == "omitted")

    def _error_event(self, error: RequestError) -> Json:
        return anthropic_error(error)

    def _snapshot(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": [self._content(block) for block in self._blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def _started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._snapshot()}]

    def _opened(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": self._content(block)}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        hidden = block.kind == "thinking" and self._hides_thinking
        return [] if hidden else [_delta(block, *DELTAS[block.kind], text)]

    def _closed(self, block: Block) -> list[Json]:
        signed = [_delta(block, "signature_delta", "signature", SIGNATURE)] * (block.kind == "thinking")
        return [*signed, {"type": "content_block_stop", "index": block.index}]

    def _finished(self) -> list[Json]:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [ending, {"type": "message_stop"}]

    def _content(self, block: Block) -> Json:
        if block.call:
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": _input(block)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        return {
            "type": "thinking",
            "thinking": "" if self._hides_thinking else block.text,
            "signature": "" if block.status == "in_progress" else SIGNATURE,
        }

    def _ending(self) -> Json:
        (writer,) = self.reply.writers.values()
        stop = writer.stop_string if self._finish_reason == "stop" else None
        return {
            "stop_reason": "stop_sequence" if stop else STOP_REASONS[self._finish_reason],
            "stop_sequence": stop,
            "reasoning_end_reason": self._reasoning_end_reason,
        }

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _delta(block: Block, kind: str, field: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}


def _input(block: Block) -> Any:
    """Of a call that was cut off, the arguments that are whole."""
    try:
        return from_json(block.text.strip() or "{}", allow_partial=True)
    except ValueError as error:
        raise RequestError(f"The model's arguments cannot be read: {error}. Narrow the schema.") from None
