"""Notices an answer that is a call without its opening marker (cut-off thinking brings those on)."""

from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.backend import load_xgrammar
from fastdeploy_lite.model_executor.guided_decoding.compiler import Grammar
from fastdeploy_lite.request import CALL_START, Label


class BareCall:
    def __init__(self, calls: Grammar) -> None:
        self._calls = calls
        self._text = b""
        self.matcher: Any = None  # past the answer's text, once that has begun like a call

    def label(self, text: bytes) -> Label | None:
        """Takes each token's text until the answer is decided. None: it is still blank."""
        if not self._text and not (text := text.lstrip()):
            return None
        if not self._text:
            self.matcher = load_xgrammar().GrammarMatcher(self._calls)
            self.matcher.accept_string(CALL_START)
        self._text += text
        if not self.matcher.accept_string(text):
            return Label.ANSWER
        return Label.TOOL_CALL if b'"arguments"' in self._text else Label.CALL_OR_ANSWER
