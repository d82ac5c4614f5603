"""Replies in the shapes of OpenAI's /v1/responses."""

import itertools
import time
from typing import Any

from fastdeploy_lite.entrypoints.dialects.blocks import Block, BlockFormat
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.entrypoints.serving.error_shapes import responses_error
from fastdeploy_lite.errors import RequestError

STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", None: "in_progress"}
ITEM_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc"}
TEXT_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature"}
ECHOED |= {"text", "tool_choice", "tools", "top_p"}


class ResponsesFormat(BlockFormat):
    ID_PREFIX = "resp_"

    def __init__(self, *common: Any, asked: ResponsesRequest) -> None:
        super().__init__(*common)
        self._echoed = asked.model_dump(include=ECHOED)
        self._created = int(time.time())
        self._numbers = itertools.count()

    def _error_event(self, error: RequestError) -> Json:
        """The event's own fields are flat, but the official client raises only if it finds `error`."""
        body = responses_error(error)
        flat = {name: body["error"][name] for name in ("code", "message", "param")}
        return {"type": "error", "sequence_number": next(self._numbers), **flat, **body}

    def _snapshot(self) -> Json:
        status = STATUSES[self._finish_reason]
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block) for block in self._blocks],
            "reasoning_end_reason": self._reasoning_end_reason,
            "usage": self._usage() if self._finish_reason else None,
            "store": False,
            **self._echoed,
        }

    def _started(self) -> list[Json]:
        return [self._event(name, response=self._snapshot()) for name in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Json]:
        events = [self._event("output_item.added", output_index=block.index, item=self._item(block))]
        if not block.call:
            events.append(self._event("content_part.added", **self._place(block), part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> list[Json]:
        return [self._text_event(block, "delta", delta=text)]

    def _closed(self, block: Block) -> list[Json]:
        if block.call:
            events = [self._text_event(block, "done", name=block.call.name, arguments=block.text)]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._place(block), part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def _finished(self) -> list[Json]:
        return [self._event(STATUSES[self._finish_reason], response=self._snapshot())]

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, stage: str, /, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{TEXT_EVENTS[block.kind]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _item_id(self, block: Block) -> str:
        return f"{ITEM_PREFIXES[block.kind]}_{self._id.removeprefix(self.ID_PREFIX)}{block.index}"

    def _item(self, block: Block) -> Json:
        head = {"id": self._item_id(block), "status": block.status}
        if call := block.call:
            return {
                **head,
                "type": "function_call",
                "call_id": call.id,
                "name": call.name,
                "arguments": block.text,
            }
        content = [] if block.status == "in_progress" else [_part(block)]
        if block.kind == "text":
            return {**head, "type": "message", "role": "assistant", "content": content}
        return {**head, "type": "reasoning", "summary": [], "content": content}

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _part(block: Block) -> Json:
    part: Json = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
