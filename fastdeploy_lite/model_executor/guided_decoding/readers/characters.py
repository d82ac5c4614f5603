"""Turns bytes into characters as they arrive, and says what a character that is cut short could become."""

import codecs
import json
import re
from functools import lru_cache

Span = tuple[int, int]  # the first code point, and the first after the last

_HEX = rb"[0-9a-fA-F]"
_HIGH = rb"[dD][89abAB]" + _HEX * 2
_UNICODE = rb"u(?:(?![dD][89a-fA-F])%b{4}|%b\\u[dD][c-fC-F]%b{2})" % (_HEX, _HIGH, _HEX)
STRING_BODY = re.compile(rb'(?:[^"\\\x00-\x1f]+|\\["\\/bfnrt]|\\%b)*' % _UNICODE)
ESCAPE_START = re.compile(rb"\\(?:u(?:(%b{0,3})|(%b)(?:\\(?:u(%b{0,3}))?)?))?" % (_HEX, _HIGH, _HEX))
HIGH, LOW, PLANE = 0xD800, 0xDC00, 0x10000
BASIC = ((0, HIGH), (0xE000, PLANE))
BY_UTF8_LENGTH = {2: ((0x80, 0x800),), 3: ((0x800, HIGH), BASIC[1]), 4: ((PLANE, 0x110000),)}


def read_plain(data: bytes) -> tuple[str, bytes]:
    """The whole characters at the start, and the rest."""
    try:
        text, used = codecs.utf_8_decode(data)
    except UnicodeDecodeError:
        return "", b"\xff"
    return text, data[used:]


def read_quoted(data: bytes) -> tuple[str, bytes]:
    """The same within a JSON string. The rest begins with the closing quote, if that has come."""
    end = STRING_BODY.match(data).end()  # type: ignore[union-attr]
    text, rest = read_plain(data[:end])
    return json.loads(f'"{text}"') if "\\" in text else text, rest + data[end:]


def could_become(start: bytes) -> list[Span]:
    """No spans if this is not how a character starts."""
    return _could_become(start) if len(start) < 12 else []


@lru_cache(4096)
def _could_become(start: bytes) -> list[Span]:
    if escape := ESCAPE_START.fullmatch(start):
        single, high, low = escape.groups(b"")
        units, pairs = _units(single or high), []
        for first, end in _within(units, ((HIGH, LOW),)):
            for low_first, low_end in _within(_units(low), ((LOW, 0xE000),)):
                pairs.append((_paired(first, low_first), _paired(end - 1, low_end)))
        return _within(units, BASIC) + pairs
    length = 8 - (start[0] ^ 0xFF).bit_length()
    if length not in BY_UTF8_LENGTH or len(start) >= length or any(byte >> 6 != 2 for byte in start[1:]):
        return []
    code = start[0] & 0x7F >> length
    for byte in start[1:]:
        code = code << 6 | byte & 63
    missing = 6 * (length - len(start))
    return _within((code << missing, code + 1 << missing), BY_UTF8_LENGTH[length])


def _units(digits: bytes) -> Span:
    return int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16) + 1


def _paired(high: int, low: int) -> int:
    return PLANE + (high - HIGH << 10) + low - LOW


def _within(span: Span, bounds: tuple[Span, ...]) -> list[Span]:
    clipped = ((max(span[0], start), min(span[1], end)) for start, end in bounds)
    return [(start, end) for start, end in clipped if start < end]
