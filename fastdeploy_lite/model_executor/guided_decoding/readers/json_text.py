"""Follows JSON text through a schema's tables.

JSON's own structure is never in doubt, so there is one stack. Each level has lanes: the shapes that its value
may still have. There may be thousands, so they are kept out of the garbage collector's sight, and nothing
here refers back to itself.
"""

import json
import re
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.readers import containers, numbers, strings
from fastdeploy_lite.model_executor.guided_decoding.readers.characters import could_become, read_quoted
from fastdeploy_lite.model_executor.guided_decoding.readers.containers import OPENERS, Lane, Members
from fastdeploy_lite.model_executor.guided_decoding.readers.position import (
    ALL_BYTES,
    ByteSet,
    Position,
    byte_set,
)
from fastdeploy_lite.model_executor.guided_decoding.readers.strings import Listed, Spelling
from fastdeploy_lite.model_executor.guided_decoding.tables import Keyword, Number, Places, Text, Words

WHITESPACE = b" \n\t\r"
# Whitespace is bounded, or a model could write it for ever.
LAYOUT = re.compile(rb" ?[\r\n]{1,2}(?: *|\t*)")
MOST_LEADING_SPACE, MOST_SPACE, MOST_SPACE_PER_LEVEL = 2, 33, 4
QUOTE, BACKSLASH, COMMA, COLON = b'"\\,:'
CLOSERS = {b"[": ord("]"), b"{": ord("}")}
NOT_PLAIN = re.compile(rb'["\\\x00-\x1f\x80-\xff]')
NUMBER_TEXT = re.compile(rb"[-+.\deE]*")
NUMBER_STARTS = b"-0123456789"
STARTS: dict[type, ByteSet] = {Text: 1 << QUOTE, Words: 1 << QUOTE, Number: byte_set(NUMBER_STARTS)}
STARTS |= {kind: byte_set(opener) for kind, opener in OPENERS.items()}
NUMBER_BYTES, EXPONENT_BYTES = byte_set(b"-+.0123456789eE"), byte_set(b"eE")
BREAKS, SPACES = byte_set(b"\n\r"), byte_set(b" \t")
ESCAPED = byte_set([*range(32), QUOTE, BACKSLASH])
CONTINUATIONS, ESCAPE_BYTES = byte_set(range(0x80, 0xC0)), byte_set(b'"\\/bfnrtu0123456789acdeABCDEF')


def json_start(places: Places, place: int, *, spaced: bool) -> Position:
    value = _Value(places, None, None, {Lane(shape): [] for shape in places[place]})
    return _Gap(value) if spaced else value


def member_apart(due: Position) -> Position:
    """Takes the position after a key's colon, and reads that member's value as a text of its own."""
    assert isinstance(due, _Gap) and isinstance(due.point, _Value)
    value = due.point
    return _ValueApart(value.places, value.container, value.key, value.lanes)


def after_member(position: Position) -> Position | None:
    """Where its object goes on, if a value that is read apart can end here."""
    end = position.ended() if isinstance(position, _Number) else position
    return end.then if isinstance(end, _End) else None


class _Point(Position):
    """Where JSON's next token begins."""

    def most_space(self) -> int:
        raise NotImplementedError

    def takes_breaks(self) -> bool:
        return True


class _Gap(Position):
    """The whitespace before a point."""

    point: _Point
    space: bytes = b""

    def after(self, data: bytes) -> Position | None:
        if data[0] > 32:
            return self.point.after(data)
        rest = data.lstrip(WHITESPACE)
        space = self.space + data[: len(data) - len(rest)]
        if len(space) > self.point.most_space():
            return None
        if space != b" " and not (LAYOUT.fullmatch(space) and self.point.takes_breaks()):
            return None
        return self.point.after(rest) if rest else _Gap(self.point, space)

    def next_bytes(self) -> ByteSet:
        return self.point.next_bytes() | (SPACES | BREAKS) * (len(self.space) < self.point.most_space())

    def preferred(self, refused: int) -> ByteSet:
        if not self.point.takes_breaks():
            return ~(SPACES | BREAKS)
        return ~BREAKS if self.space else ALL_BYTES

    def is_enclosed(self) -> bool:
        return True


class _End(Position):
    then: Position | None = None

    def after(self, data: bytes) -> None:
        return None

    def next_bytes(self) -> ByteSet:
        return 0

    def can_end(self) -> bool:
        return True


class _Container(_Point):
    """An array or an object, after its opening bracket or after a member."""

    outer: "_Value"
    opener: bytes
    indent: int  # the most whitespace between its tokens
    lanes: list[tuple[Lane, Lane]]  # each as `outer` knows it, and as it is now
    members: Members

    def after(self, data: bytes) -> Position | None:
        if data[0] == CLOSERS[self.opener]:
            value = self.opener, frozenset(self.members.items())
            return _onward(self.outer.filled(self._closable(), value), data[1:])
        if self.members and data[0] != COMMA:
            return None
        point = self._next_member()
        return point and (_onward(_Gap(point), data[1:]) if self.members else point.after(data))

    def next_bytes(self) -> ByteSet:
        first = None if self.members else self._next_member()
        more = first.next_bytes() if first else bool(self.members) << COMMA
        return more | bool(self._closable()) << CLOSERS[self.opener]

    def most_space(self) -> int:
        """An object that can have no member is `{}`, or a model would pad it while it looks for a key."""
        has_keys = self.opener == b"[" or any(lane.shape.named or lane.shape.others for _, lane in self.lanes)
        return self.indent if has_keys else 0

    def takes_breaks(self) -> bool:
        """Not before a comma: a model that breaks the line there means to close too soon."""
        return not self.members or bool(self._closable())

    def value_at(self, key: Any) -> "_Value":
        places = self.outer.places
        lanes: dict[Lane, list[tuple[Lane, Lane]]] = {}
        for origin, lane in self.lanes:
            for inner, onward in containers.options(places, lane, self.members, key):
                lanes.setdefault(inner, []).append((origin, onward))
        return _Value(places, self, key, lanes)

    def _closable(self) -> list[Lane]:
        return [origin for origin, lane in self.lanes if containers.can_close(lane, self.members)]

    def _next_member(self) -> _Point | None:
        if self.opener == b"[":
            item = self.value_at(len(self.members))
            return item if item.lanes else None
        places, members = self.outer.places, self.members
        keys = [(lane, key) for _, lane in self.lanes for key in containers.next_keys(places, lane, members)]
        return _Key(self, keys) if keys else None


class _Key(_Point):
    container: _Container
    spellings: list[tuple[Lane, Spelling]]

    def after(self, data: bytes) -> Position | None:
        return _onward(_String(self, self.spellings), data[1:]) if data[0] == QUOTE else None

    def next_bytes(self) -> ByteSet:
        return 1 << QUOTE

    def most_space(self) -> int:
        return self.container.indent

    def filled(self, lanes: list[Lane], key: str) -> Position | None:
        return _Gap(_Colon(self.container.value_at(key))) if lanes else None


class _Colon(_Point):
    value: "_Value"

    def after(self, data: bytes) -> Position | None:
        return _onward(_Gap(self.value), data[1:]) if data[0] == COLON else None

    def next_bytes(self) -> ByteSet:
        return 1 << COLON

    def most_space(self) -> int:
        return self.value.most_space()

    def takes_breaks(self) -> bool:
        return False


class _Value(_Point):
    places: Places
    container: _Container | None
    key: Any
    lanes: dict[Lane, list[tuple[Lane, Lane]]]  # each with the container's lanes that it would keep open

    def after(self, data: bytes) -> Position | None:
        first, lanes = data[:1], self.lanes
        if first == b'"':
            texts = [lane for lane in lanes if isinstance(lane.shape, (Text, Words))]
            spellings = [
                (lane, begun) for lane in texts if (begun := strings.begin(lane.shape, lane.excluded))
            ]
            return _onward(_String(self, spellings), data[1:]) if spellings else None
        if first in NUMBER_STARTS:
            return _Number(self, [lane for lane in lanes if isinstance(lane.shape, Number)], b"").after(data)
        if first in CLOSERS:
            own = [
                (lane, containers.opened(lane)) for lane in lanes if OPENERS.get(type(lane.shape)) == first
            ]
            indent = (self.container.indent if self.container else MOST_SPACE) + MOST_SPACE_PER_LEVEL
            return _onward(_Gap(_Container(self, first, indent, own, {})), data[1:]) if own else None
        named = [lane for lane in lanes if isinstance(lane.shape, Keyword) and lane.shape.text[:1] == first]
        text = named[0].shape.text if named else b""
        return _Keyword(self.filled(named, text), text).after(data) if text else None

    def next_bytes(self) -> ByteSet:
        found = 0
        for lane in self.lanes:
            found |= STARTS.get(type(lane.shape)) or 1 << lane.shape.text[0]
        return found

    def most_space(self) -> int:
        return self.container.indent if self.container else MOST_LEADING_SPACE

    def filled(self, lanes: list[Lane], value: Any) -> Position | None:
        """What follows a value that has turned out to have these shapes."""
        if not (lanes and (container := self.container)):
            return _End() if lanes else None
        onward = {
            (origin, containers.with_member(lane, self.key, value)): None
            for each in lanes
            for origin, lane in self.lanes[each]
        }
        members = container.members | {self.key: value}
        return _Gap(_Container(container.outer, container.opener, container.indent, list(onward), members))


class _ValueApart(_Value):
    def filled(self, lanes: list[Lane], value: Any) -> Position | None:
        return (then := super().filled(lanes, value)) and _End(then)


class _Keyword(Position):
    then: Position | None
    rest: bytes

    def after(self, data: bytes) -> Position | None:
        if data.startswith(self.rest):
            return _onward(self.then, data[len(self.rest) :])
        return _Keyword(self.then, self.rest[len(data) :]) if self.rest.startswith(data) else None

    def next_bytes(self) -> ByteSet:
        return 1 << self.rest[0]


class _Number(Position):
    value: _Value
    lanes: list[Lane]
    text: bytes

    def after(self, data: bytes) -> Position | None:
        end = NUMBER_TEXT.match(data).end()  # type: ignore[union-attr]
        if not end:
            return _onward(self.ended(), data)
        text = self.text + data[:end]
        lanes = [lane for lane in self.lanes if numbers.can_finish(lane.shape, lane.excluded, text)]
        return _onward(_Number(self.value, lanes, text), data[end:]) if lanes else None

    def next_bytes(self) -> ByteSet:
        return NUMBER_BYTES | (ended.next_bytes() if (ended := self.ended()) else 0)

    def can_end(self) -> bool:
        return isinstance(self.ended(), _End)

    def preferred(self, refused: int) -> ByteSet:
        """A model that meant to stop adds no digit, and gets an exponent only if digits cannot help."""
        ended = self.ended()
        if not bytes([refused]).isdigit():
            if ended:
                return ~NUMBER_BYTES & ended.preferred(refused)
            if self.text[-1:].isdigit() and self.after(b"e") and all(map(self._is_past_digits, self.lanes)):
                return EXPONENT_BYTES
        return ~EXPONENT_BYTES

    def _is_past_digits(self, lane: Lane) -> bool:
        size = abs(float(self.text))
        return size > max(lane.shape.high, -lane.shape.low) or (size > 0 and b"." in self.text)

    def ended(self) -> Position | None:
        lanes = [lane for lane in self.lanes if numbers.is_finished(lane.shape, lane.excluded, self.text)]
        return self.value.filled(lanes, numbers.value_of(self.text)) if lanes else None


class _String(Position):
    owner: _Key | _Value
    spellings: list[tuple[Lane, Spelling]]
    text: str = ""
    partial: bytes = b""  # the start of a character

    def after(self, data: bytes) -> Position | None:
        if self.partial or NOT_PLAIN.search(data):
            added, rest = read_quoted(self.partial + data)
        else:
            added, rest = data.decode(), b""
        text, spellings = self.text + added, self.spellings
        if added:
            spellings = [(lane, moved) for lane, each in spellings if (moved := each.after(text, added))]
        if rest[:1] == b'"':
            lanes = [lane for lane, spelling in spellings if spelling.is_finished(text)]
            return _onward(self.owner.filled(lanes, text), rest[1:])
        if rest:
            spans = could_become(rest)
            spellings = [each for each in spellings if any(each[1].takes_any(text, *span) for span in spans)]
        return _String(self.owner, spellings, text, rest) if spellings else None

    def next_bytes(self) -> ByteSet:
        if self.partial:
            return ESCAPE_BYTES if self.partial[0] == BACKSLASH else CONTINUATIONS
        plain = ends = 0
        for _, spelling in self.spellings:
            plain |= spelling.first_bytes(self.text)
            ends |= spelling.is_finished(self.text)
        return plain & ~ESCAPED | bool(plain) << BACKSLASH | ends << QUOTE

    def preferred(self, refused: int) -> ByteSet:
        """An escape is for the characters that need one."""
        needs_one = any(spelling.first_bytes(self.text) & ESCAPED for _, spelling in self.spellings)
        return ALL_BYTES if self.partial or needs_one else ~(1 << BACKSLASH)

    def is_enclosed(self) -> bool:
        return True

    def wanders(self) -> bool:
        return isinstance(self.owner, _Key) and not any(
            isinstance(spelling, Listed) or self.owner.container.members.keys() >= lane.shape.required
            for lane, spelling in self.spellings
        )

    def room(self) -> int:
        return super().room() if self.partial else max(each.room(self.text) for _, each in self.spellings)

    def certain(self) -> bytes:
        rest = self.spellings[0][1].certain(self.text) if len(self.spellings) == 1 else ""
        return json.dumps(rest, ensure_ascii=False)[1:-1].encode() if rest and not self.partial else b""


def _onward(position: Position | None, rest: bytes) -> Position | None:
    return position.after(rest) if position and rest else position
