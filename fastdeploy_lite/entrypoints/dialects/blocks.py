"""A reply as a row of blocks, each of which opens, grows and closes before the next."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from fastdeploy_lite.entrypoints.serving.encoding import KEEP_ALIVE, Json, named_event
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.output.choice import Delta
from fastdeploy_lite.output.reply import Reply
from fastdeploy_lite.output.tool_calls import ToolCall

ID_DIGITS = 32  # too many to guess, since an id fetches a stored reply

Kind = Literal["thinking", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: Kind
    call: ToolCall | None  # its first piece, which has the id and the name
    pieces: list[str] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def _pieces(delta: Delta) -> Iterator[tuple[Kind, str, ToolCall | None]]:
    if delta.reasoning is not None:
        yield "thinking", delta.reasoning, None
    if delta.content:
        yield "text", delta.content, None
    for call in delta.tool_calls:
        yield "call", call.arguments, call if call.name else None


class BlockFormat(ABC):
    """Writes one choice. The whole reply is what its stream's events leave behind."""

    ID_PREFIX: ClassVar[str]

    def __init__(self, reply: Reply, model_name: str, tokenizer: Tokenizer) -> None:
        self.reply = reply
        self.fields: Json = {}  # further ones for a whole reply
        self._id = reply.name = self.ID_PREFIX + secrets.token_hex(ID_DIGITS // 2)
        self._model_name = model_name
        self._tokenizer = tokenizer
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None
        self._reasoning_end_reason: str | None = None

    def whole(self, deltas: list[Delta]) -> Json:
        for delta in deltas:
            self._events(delta)
        return self._snapshot() | self.fields

    def stream_delta(self, delta: Delta) -> bytes:
        return b"".join(map(named_event, self._events(delta)))

    def stream_keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def stream_failure(self, error: RequestError) -> bytes:
        return named_event(self._error_event(error))

    def stream_ending(self) -> bytes:
        """The last delta has brought the last event."""
        return b""

    def _events(self, delta: Delta) -> list[Json]:
        events = self._started() if delta.is_first else []
        for kind, text, new_call in _pieces(delta):
            if new_call or not self._blocks or self._blocks[-1].kind != kind:
                events += self._close_block(cut_off=False)
                self._blocks.append(Block(len(self._blocks), kind, new_call))
                events += self._opened(self._blocks[-1])
            if text:
                self._blocks[-1].pieces.append(text)
                events += self._grown(self._blocks[-1], text)
        if delta.reasoning_end_reason:
            self._reasoning_end_reason = delta.reasoning_end_reason
        if delta.finish_reason:
            self._finish_reason = delta.finish_reason
            events += self._close_block(cut_off=delta.finish_reason == "length") + self._finished()
        return events

    def _close_block(self, *, cut_off: bool) -> list[Json]:
        if not self._blocks:
            return []
        self._blocks[-1].status = "incomplete" if cut_off else "completed"
        return self._closed(self._blocks[-1])

    @abstractmethod
    def _error_event(self, error: RequestError) -> Json: ...

    @abstractmethod
    def _snapshot(self) -> Json:
        """The reply so far."""

    @abstractmethod
    def _started(self) -> list[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _grown(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _finished(self) -> list[Json]: ...
