"""Reads tool calls from text that arrives in pieces. A grammar wrote it, so its shape is certain, and
the engine has turned any arguments in tags into JSON."""

import json
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from fastdeploy_lite.reply_formats import Calls

JSON_STRING = r'"(?:[^"\\]|\\.)*"'


@dataclass(slots=True)
class ToolCall:
    """A call or, in a stream, a piece of one. Only its first piece has an id and a name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


def join_calls(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    by_index: dict[int, list[ToolCall]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [
        ToolCall(index, "".join(piece.arguments for piece in own), own[0].id, own[0].name)
        for index, own in by_index.items()
    ]


@cache
def _head(form: Calls) -> re.Pattern[str]:
    before = "|".join(re.escape(text or form.start) for text in form.before_name)
    return re.compile(
        f"(?:{before})({JSON_STRING if form.quotes_name else '.+?'}){re.escape(form.after_name)}"
    )


class ToolCallReader:
    def __init__(self, form: Calls) -> None:
        self._form = form
        self.calls = 0
        self._between = ""  # since the last call's arguments
        self._in_arguments = self._in_string = self._escaped = False
        self._depth = 0

    def feed(self, text: str) -> list[ToolCall]:
        pieces = []
        while text:
            piece = ToolCall(self.calls - 1)
            if not self._in_arguments:
                self._between += text
                if not (head := _head(self._form).search(self._between)):
                    break
                name = json.loads(head[1]) if self._form.quotes_name else head[1]
                piece = ToolCall(self.calls, id=f"call_{secrets.token_hex(12)}", name=name)
                text, self._between, self._in_arguments = self._between[head.end() :], "", True
                self.calls += 1
            end = self._end_of_arguments(text)
            piece.arguments, text = text[:end], text[end:]
            pieces.append(piece)
        return pieces

    def _end_of_arguments(self, text: str) -> int:
        for index, character in enumerate(text):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
                continue
            self._in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            if not self._depth:
                self._in_arguments = False
                return index + 1
        return len(text)
