"""Replies in the shapes of OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from fastapi import Response

from fastdeploy_lite.entrypoints.dialects.blocks import ID_DIGITS, Block, BlockFormat
from fastdeploy_lite.entrypoints.dialects.responses.custom_input import CustomInputReader
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.dialects.responses.tools import HostedTool
from fastdeploy_lite.entrypoints.serving.encoding import Json, named_event
from fastdeploy_lite.entrypoints.serving.error_shapes import responses_error
from fastdeploy_lite.errors import RequestError

STATUSES = {"stop": "completed", "tool_calls": "completed", "length": "incomplete", None: "in_progress"}
ITEM_PREFIXES = {"thinking": "rs", "text": "msg", "call": "fc", "custom": "ctc"}
TEXT_EVENTS = {
    "thinking": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
    "custom": "custom_tool_call_input",
}
ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
ECHOED |= {"reasoning", "store", "temperature", "text", "tool_choice", "top_p", "truncation"}


class ResponsesFormat(BlockFormat):
    ID_PREFIX = "resp_"

    def __init__(self, *common: Any, asked: ResponsesRequest, keep: Callable[[Json], bool]) -> None:
        """`keep` is given the response when it has ended, and says whether it was stored."""
        super().__init__(*common)
        self._echoed = asked.model_dump(include=ECHOED)
        self._echoed["tools"] = [
            tool.model_dump() for tool in asked.tools if not isinstance(tool, HostedTool)
        ]
        self._targets = asked.toolbox().targets
        self._keep = keep
        self._created = int(time.time())
        self._numbers = itertools.count()
        self._custom_input = CustomInputReader()
        self._has_started = False
        self._stopped: Json = {}  # the fields that say why, if it ended without finishing

    def stream_keep_alive(self) -> bytes:
        """Codex's idle timer counts events, and not comments."""
        if self._finish_reason:
            return b""
        events = self._started() or [self._event("in_progress", response=self._snapshot())]
        return b"".join(map(named_event, events))

    def stream_failure(self, error: RequestError) -> bytes:
        """Codex passes over an error event, and learns the cause only from response.failed."""
        first = b"".join(map(named_event, self._started())) + super().stream_failure(error)
        self._stop("failed", _failure(error))
        return first + named_event(self._event("failed", response=self._snapshot()))

    def cancel(self) -> None:
        """A client that stopped reading may still refer to the items that it saw."""
        if self._blocks and not (self._finish_reason or self._stopped):
            self._stop("cancelled", None)

    def _stop(self, status: str, error: Json | None) -> None:
        self._stopped = {"status": status, "error": error}
        if self._blocks:
            self._blocks[-1].status = "incomplete"
        self._store()

    def _store(self) -> None:
        self._echoed["store"] = self._keep(self._snapshot())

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
            **self._echoed,
            **self._stopped,
        }

    def _started(self) -> list[Json]:
        names = () if self._has_started else ("created", "in_progress")
        self._has_started = True
        return [self._event(name, response=self._snapshot()) for name in names]

    def _opened(self, block: Block) -> list[Json]:
        self._custom_input = CustomInputReader()
        events = [self._event("output_item.added", output_index=block.index, item=self._item(block))]
        if not block.call:
            events.append(self._event("content_part.added", **self._place(block), part=_part(block)))
        return events

    def _grown(self, block: Block, text: str) -> list[Json]:
        if self._kind(block) == "custom":
            text = self._custom_input.feed(text)
        return [self._text_event(block, "delta", delta=text)] if text else []

    def _closed(self, block: Block) -> list[Json]:
        item = self._item(block)
        if self._kind(block) == "custom":
            events = [self._text_event(block, "done", input=item["input"])]
        elif block.call:
            events = [self._text_event(block, "done", name=item["name"], arguments=block.text)]
        else:
            events = [
                self._text_event(block, "done", text=block.text),
                self._event("content_part.done", **self._place(block), part=_part(block)),
            ]
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _finished(self) -> list[Json]:
        self._store()
        return [self._event(STATUSES[self._finish_reason], response=self._snapshot())]

    def _event(self, event: str, /, **fields: Any) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, stage: str, /, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._event(f"{TEXT_EVENTS[self._kind(block)]}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.call else place | {"content_index": 0}

    def _kind(self, block: Block) -> str:
        return "custom" if block.call and self._targets[block.call.name or ""].is_custom else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{ITEM_PREFIXES[self._kind(block)]}_{self._id.removeprefix(self.ID_PREFIX)}{block.index}"

    def _item(self, block: Block) -> Json:
        head: Json = {"id": self._item_id(block), "status": block.status}
        if call := block.call:
            target = self._targets[call.name or ""]
            head |= {"call_id": call.id, "name": target.name}
            if target.namespace:
                head["namespace"] = target.namespace
            if target.is_custom:
                return {**head, "type": "custom_tool_call", "input": CustomInputReader().feed(block.text)}
            return {**head, "type": "function_call", "arguments": block.text}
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


def _failure(error: RequestError) -> Json:
    code = error.code or ("invalid_prompt" if error.status < 500 else "server_error")
    return {"code": code, "message": responses_error(error)["error"]["message"]}


def failed_stream(error: RequestError) -> Response:
    """A refusal as a stream of one event."""
    response = {"object": "response", "status": "failed", "error": _failure(error)}
    event = named_event({"type": "response.failed", "sequence_number": 0, "response": response})
    return Response(event, media_type="text/event-stream")


def _part(block: Block) -> Json:
    part: Json = {"type": TEXT_EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part


def response_id_of(item_id: str) -> str:
    """An item's id has its response's digits, and then its index."""
    return ResponsesFormat.ID_PREFIX + item_id.partition("_")[2][:ID_DIGITS]
