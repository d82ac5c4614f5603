"""Follows arguments that are written in tags, as in `<parameter=city>\\nOslo\\n</parameter>\\n`.

They are turned into a JSON object as they come, and the JSON reader judges that. So every keyword holds just
as in JSON, and the text that was judged is the text that the client is sent.

A text may have several readings: a line break may begin a value's end, and `null` may be a string. What they
agree on is settled, and the rest waits. A value that is valid either way is not a string.
"""

import json
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from os.path import commonprefix

from msgspec import Struct

from fastdeploy_lite.model_executor.guided_decoding.readers.json_text import (
    BACKSLASH,
    ESCAPED,
    QUOTE,
    after_member,
    member_apart,
)
from fastdeploy_lite.model_executor.guided_decoding.readers.position import (
    ALL_BYTES,
    ByteSet,
    Position,
)
from fastdeploy_lite.reply_formats import Tags

# As Qwen3.5's template prints them, and so as the model has learned them.
PYTHON_WORDS = {b"True": b"true", b"False": b"false", b"None": b"null"}
IN_A_STRING = [json.dumps(chr(byte))[1:-1].encode() if byte < 127 else bytes([byte]) for byte in range(256)]


class _State(Struct, eq=False):
    def after(self, byte: int) -> "list[Reading]":
        return []

    def next_bytes(self) -> ByteSet:
        return 0


Reading = tuple[_State, bytes]  # with the JSON that it has yet to settle
Then = Callable[[], list[Reading]]
END = _State()


class _Fixed(_State):
    text: bytes
    then: Then
    follows_value: bool = False

    def after(self, byte: int) -> list[Reading]:
        if byte != self.text[0]:
            return []
        return [(_Fixed(self.text[1:], self.then), b"")] if self.text[1:] else self.then()

    def next_bytes(self) -> ByteSet:
        return 1 << self.text[0]


class _Raw(_State):
    """A key or a string, which stands as it is up to the first `ending`."""

    json: Position
    ending: bytes
    then: Callable[[Position], list[Reading]]  # takes the JSON after the closing quote
    matched: int = 0  # bytes of the ending that the text ends with

    def after(self, byte: int) -> list[Reading]:
        begins = byte == self.ending[0]
        matched = self.matched + 1 if byte == self.ending[self.matched] else int(begins)
        return (self.ended() if begins else []) + self.longer(bytes([byte]), matched)

    def ended(self) -> list[Reading]:
        """Past the first byte of the ending."""
        closed = self.json.after(b'"')
        return [(_Fixed(self.ending[1:], partial(self.then, closed)), b'"')] if closed else []

    def longer(self, data: bytes, matched: int = 0) -> list[Reading]:
        text = b"".join(map(IN_A_STRING.__getitem__, data))
        moved = self.json.after(text) if matched < len(self.ending) else None
        return [(_Raw(moved, self.ending, self.then, matched), text)] if moved else []

    def next_bytes(self) -> ByteSet:
        own = self.json.next_bytes() & self.json.preferred(QUOTE)
        escaped = ESCAPED if own >> BACKSLASH & 1 else 0
        return own & ~ESCAPED | escaped | (own >> QUOTE & 1) << self.ending[0]


class _Json(_State):
    """A value that is no string."""

    json: Position
    ending: bytes
    then: Callable[[Position], list[Reading]]
    is_new: bool = True

    def after(self, byte: int) -> list[Reading]:
        if byte == self.ending[0] and (closed := after_member(self.json)):
            return [(_Fixed(self.ending[1:], partial(self.then, closed)), b"")]
        moved = None if self.is_new and byte == QUOTE else self.json.after(bytes([byte]))
        return [(_Json(moved, self.ending, self.then, False), bytes([byte]))] if moved else []

    def next_bytes(self) -> ByteSet:
        return self.json.next_bytes() & ~(self.is_new << QUOTE) | self.json.can_end() << self.ending[0]


class _Syntax:
    """Each method takes the JSON so far, and gives the readings of what may follow it."""

    def __init__(self, tags: Tags) -> None:
        self._before_key, self._after_key = tags.before_key.encode(), tags.after_key.encode()
        self._after_value, self._between = tags.after_value.encode(), tags.between.encode()
        self._end = tags.end.encode()

    def argument_or_end(self, json: Position, opening: bytes = b', "') -> list[Reading]:
        readings: list[Reading] = []
        if key := json.after(opening):
            begun = _Raw(key, self._after_key, self._value)
            readings.append((_Fixed(self._before_key, lambda: [(begun, opening)]), b""))
        if json.after(b"}"):
            readings.append((_Fixed(self._end, lambda: [(END, b"}")]), b""))
        return readings

    def _value(self, key: Position) -> list[Reading]:
        due, ending = key.after(b":"), self._after_value
        assert due
        value = member_apart(due)
        readings: list[Reading] = [(_Json(value, ending, self._after), b"")] if value.next_bytes() else []
        for word, text in PYTHON_WORDS.items():
            if closed := due.after(text):
                readings.append((_Fixed(word + ending, partial(self._after, closed)), text))
        if string := due.after(b'"'):
            # The line break after the key may be the ending's too, if the string is empty.
            raw = _Raw(string, ending, self._after, int(self._after_key[-1] == ending[0]))
            readings += [(state, b'"' + text) for state, text in (*raw.ended() * raw.matched, (raw, b""))]
        return [(state, b": " + text) for state, text in readings if state.next_bytes()]

    def _after(self, json: Position) -> list[Reading]:
        return [(_Fixed(self._between, partial(self.argument_or_end, json), follows_value=True), b"")]


def tagged_start(json_start: Position, tags: Tags) -> Position:
    opened = json_start.after(b"{")
    assert opened
    return _Tagged([(state, b"{") for state, _ in _Syntax(tags).argument_or_end(opened, b'"')])


class _Tagged(Position):
    readings: list[Reading]
    settled: bytes = b""

    def after(self, data: bytes) -> Position | None:
        readings = self.readings
        state, waiting = readings[0]
        if isinstance(state, _Raw) and not (readings[1:] or state.matched or state.ending[0] in data):
            readings = [(moved, waiting + text) for moved, text in state.longer(data)]
        else:
            for byte in data:
                readings = [(moved, old + new) for each, old in readings for moved, new in each.after(byte)]
                ended = [each for each in readings if isinstance(each[0], _Fixed) and each[0].follows_value]
                readings = ended[:1] or readings
        if not readings:
            return None
        settled = commonprefix([text for _, text in readings]) or b""  # noqa: RUF071
        return _Tagged([(state, text[len(settled) :]) for state, text in readings], settled)

    def as_json(self) -> bytes:
        return self.settled

    def next_bytes(self) -> ByteSet:
        return reduce(or_, (state.next_bytes() for state, _ in self.readings))

    def can_end(self) -> bool:
        return self.readings[0][0] is END

    def is_enclosed(self) -> bool:
        return not self.can_end()

    def preferred(self, refused: int) -> ByteSet:
        states = (state for state, _ in self.readings)
        return reduce(
            or_, (each.json.preferred(refused) if isinstance(each, _Json) else ALL_BYTES for each in states)
        )

    def wanders(self) -> bool:
        return all(isinstance(state, _Raw) and state.json.wanders() for state, _ in self.readings)

    def certain(self) -> bytes:
        (state, _), *others = self.readings
        if others or not isinstance(state, _Fixed | _Raw):
            return b""
        return state.text if isinstance(state, _Fixed) else state.json.certain().partition(b"\\")[0]
