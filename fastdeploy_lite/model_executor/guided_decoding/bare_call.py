"""Notices an answer that is a call without its opening marker (cut-off thinking brings those on)."""

from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position
from fastdeploy_lite.request import CALL_START, Label


class BareCall:
    def __init__(self, calls: Grammar) -> None:
        self._calls = calls
        self._text = b""
        self.position: Position | None = None  # past the answer's text, while that is like a call's start

    def label(self, text: bytes) -> Label | None:
        """Takes each token's text until the answer is decided. None: it is still blank."""
        if not (text := text if self._text else text.lstrip()):
            return Label.CALL_OR_ANSWER if self._text else None
        if not self._text and text.startswith(b"{"):
            self.position = self._calls.start().after(CALL_START.encode())
        self._text += text
        self.position = self.position and self.position.after(text)
        if not self.position:
            return Label.ANSWER
        return Label.TOOL_CALL if b'"arguments"' in self._text else Label.CALL_OR_ANSWER
