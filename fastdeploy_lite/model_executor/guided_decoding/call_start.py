"""Notices calls that no single token begins: those whose opener is spelled with several, and an answer that
is a call without its opener (Llama 3 writes them so, and cut-off thinking brings them on in other models)."""

from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position
from fastdeploy_lite.request import Label, Vocabulary


class CallStart:
    def __init__(self, calls: Grammar, vocabulary: Vocabulary, *, only_at_start: bool) -> None:
        self._calls = calls
        self._opener = vocabulary.calls.opener.encode()
        self._is_spelled = vocabulary.call_opener_id is None
        self._only_at_start = only_at_start
        # A bare call is sure once its name has been followed by this.
        self._proof = vocabulary.calls.after_name.rstrip(": \n").encode()
        self._start = b""  # the answer, while it may be a bare call
        self._is_blank = True
        self._spelled = b""  # as much of the opener as the answer ends with
        self.position: Position | None = None  # in the calls' grammar

    @property
    def is_over(self) -> bool:
        """Whether no later text can begin a call."""
        goes_on = self._is_spelled and (bool(self._spelled) or not self._only_at_start)
        return not (self._is_blank or self.position or goes_on)

    def could_begin_with(self, text: bytes) -> bool:
        """Whether a token with this text might be the first that is sure to be a call's."""
        return self._is_blank or self.position is not None or self._opener[-1:] in text

    def label(self, text: bytes) -> Label:
        """Takes the text of each of the answer's tokens."""
        was_blank = self._is_blank
        if was_blank and not (text := text.lstrip()):
            return Label.ANSWER
        self._is_blank = False
        if was_blank or self.position:
            self._start += text
            self.position = self.position.after(text) if self.position else self._opened(text)
            if self.position and self._proof in self._start:
                return Label.TOOL_CALL
        label = self._spell(text, was_blank) if self._is_spelled else Label.ANSWER
        return Label.CALL_OR_ANSWER if self.position and label == Label.ANSWER else label

    def _spell(self, text: bytes, is_first: bool) -> Label:
        seen, held = self._spelled + text, bool(self._spelled)
        if self._only_at_start and not (is_first or held):
            return Label.ANSWER
        before, opener, rest = seen.partition(self._opener)
        if opener and not (before and self._only_at_start) and (position := self._opened(rest)):
            self.position = position
            return Label.TOOL_CALL
        at = 0 if self._only_at_start else max(seen.rfind(self._opener[:1]), 0)
        self._spelled = seen[at:] if self._opener.startswith(seen[at:]) and not opener else b""
        # What was held has turned out to be an answer if the opener must begin again.
        return Label.CALL_OR_ANSWER if self._spelled and not (held and at) else Label.ANSWER

    def _opened(self, text: bytes) -> Position | None:
        return self._calls.start().after(self._opener + text)
