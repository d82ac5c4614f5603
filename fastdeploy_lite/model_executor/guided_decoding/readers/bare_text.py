"""Follows text that a regex or a list of choices binds."""

from fastdeploy_lite.model_executor.guided_decoding.readers.characters import could_become, read_plain
from fastdeploy_lite.model_executor.guided_decoding.readers.position import ALL_BYTES, ByteSet, Position
from fastdeploy_lite.model_executor.guided_decoding.readers.strings import Spelling


class BareText(Position):
    spelling: Spelling
    text: str = ""
    partial: bytes = b""  # the start of a character

    def after(self, data: bytes) -> Position | None:
        added, rest = read_plain(self.partial + data)
        text = self.text + added
        spelling = self.spelling.after(text, added)
        if not spelling or (rest and not any(spelling.takes_any(text, *span) for span in could_become(rest))):
            return None
        return BareText(spelling, text, rest)

    def next_bytes(self) -> ByteSet:
        return ALL_BYTES if self.partial else self.spelling.first_bytes(self.text)

    def can_end(self) -> bool:
        return not self.partial and self.spelling.is_finished(self.text)

    def certain(self) -> bytes:
        return self.spelling.certain(self.text).encode()[len(self.partial) :]
