"""Follows a text that may yet be a constrained answer or a call."""

from fastdeploy_lite.model_executor.guided_decoding.readers.position import ByteSet, Position


class AnswerOrCall(Position):
    answer: Position
    call: Position
    is_blank: bool = True

    def after(self, data: bytes) -> Position | None:
        answer, text = self.answer.after(data), data.lstrip() if self.is_blank else data
        if not text:  # whitespace alone must not rule the answer out
            return answer and AnswerOrCall(answer, self.call)
        call = self.call.after(text)
        return AnswerOrCall(answer, call, False) if answer and call else answer or call

    def next_bytes(self) -> ByteSet:
        return self.answer.next_bytes() | self.call.next_bytes()

    def can_end(self) -> bool:
        return self.answer.can_end()

    def preferred(self, refused: int) -> ByteSet:
        """A model that has failed to write either is not led into a call."""
        return self.answer.next_bytes() & self.answer.preferred(refused)
