"""Reads a regular expression, as ECMAScript or Python writes it, into five kinds of node."""

import re
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import regex

from fastdeploy_lite.model_executor.guided_decoding.tables import ANY, NO_LIMIT, Ranges
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")


@dataclass(eq=False)
class Character:
    ranges: Ranges


@dataclass(eq=False)
class Branch:
    options: list["Nodes"]


@dataclass(eq=False)
class Repeat:
    least: int
    most: int
    body: "Nodes"


@dataclass(eq=False)
class Ahead:
    body: "Nodes"
    wanted: bool


@dataclass(eq=False)
class Behind:
    ranges: Ranges
    wanted: bool


Nodes = list[Character | Branch | Repeat | Ahead | Behind]

ANY_CHARACTER = Character(ANY)
ESCAPE = r"\\[pP](?:\{[^}]*\}|\w)|\\u\{\w+\}|\\c[A-Za-z]|\\."
ESCAPE_OR_CLASS = re.compile(rf"{ESCAPE}|\[\^\]|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?<(?![=!])", re.DOTALL)
# Dialects differ on these. Each has the members that all agree on, and those that any would count.
CATEGORIES = {
    "DIGIT": ("[0-9]", r"\d"),
    "WORD": ("[0-9A-Za-z_]", r"\w"),
    "SPACE": (r"[^\S\x1c-\x1f\x85]", r"[\s\ufeff]"),
    "DOT": (r"[^\n\r\u2028\u2029]", "."),
}


def joined(runs: Iterable[tuple[int, int]]) -> Ranges:
    bounds: list[int] = []
    for start, end in sorted(runs):
        if bounds and start <= bounds[-1]:
            bounds[-1] = max(end, bounds[-1])
        elif start < end:
            bounds += start, end
    return tuple(bounds)


def _runs(ranges: Ranges) -> list[tuple[int, int]]:
    return list(zip(ranges[::2], ranges[1::2], strict=True))


def _outside(ranges: Ranges) -> Ranges:
    return joined(_runs((0, *joined([*_runs(ranges), (ANY[1], ANY[2])]), ANY[3])))


@cache
def _every_character() -> str:
    return "".join(map(chr, range(ANY[-1])))


@cache
def _members(character_class: str, library: Any = re) -> Ranges:
    return joined(run.span() for run in library.finditer(character_class + "+", _every_character()))


def _for_python(found: re.Match[str], *, in_class: bool = False) -> str:
    text = found[0]
    if text[:2] in (r"\p", r"\P"):
        runs = "".join(rf"\U{start:08x}-\U{end - 1:08x}" for start, end in _runs(_members(text, regex)))
        return runs if in_class else f"[{runs}]"
    if text.startswith((r"\u{", r"\c")) and text[2:]:
        return rf"\U{int(text[3:-1], 16) if text[1] == 'u' else ord(text[2]) % 32:08x}"
    if text[0] == "[" and text != "[^]":
        # Beside a category, a hyphen is itself.
        text = re.sub(r"(\\[dwsDWS]|\\[pP]\{[^}]*\})-|-(?=\\[dwsDWSpP])|(\\.)", _plain_hyphen, text)
        return re.sub(ESCAPE, lambda escape: _for_python(escape, in_class=True), text)
    return {"[^]": r"(?s:.)", "(?<": "(?P<", r"\z": r"\Z"}.get(text, text)


def _plain_hyphen(found: re.Match[str]) -> str:
    return found[2] or (found[1] or "") + r"\-"


@cache
def parse(pattern: str, *, wide: bool = False) -> Nodes:
    """It matches what every dialect would or, if `wide`, what any would."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # of syntax that Python may add
            parsed = _parser.parse(ESCAPE_OR_CLASS.sub(_for_python, pattern))
    except (re.error, regex.error, OverflowError, ValueError) as error:
        cause = getattr(error, "msg", error)
        raise UnenforceableError(f"is not a regular expression that can be read ({cause})") from None
    return _read(parsed, parsed.state.flags, wide)


def _read(items: Any, flags: int, wide: bool) -> Nodes:
    nodes: Nodes = []
    for code, value in items:
        match str(code):
            case "LITERAL" | "NOT_LITERAL" | "IN" | "ANY":
                nodes.append(Character(_character(str(code), value, flags, wide)))
            case "BRANCH":
                nodes.append(Branch([_read(option, flags, wide) for option in value[1]]))
            case "SUBPATTERN":
                nodes += _read(value[3], (flags | value[1]) & ~value[2], wide)
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, body = value
                nodes.append(
                    Repeat(least, NO_LIMIT if most == _parser.MAXREPEAT else most, _read(body, flags, wide))
                )
            case "ASSERT" | "ASSERT_NOT":
                wanted = str(code) == "ASSERT"
                nodes.append(_lookaround(value[0], _read(value[1], flags, wide == wanted), wanted))
            case "AT":
                nodes.append(_anchor(str(value), flags))
            case "FAILURE":
                nodes.append(Branch([]))
            case _:
                raise UnenforceableError("has a back-reference, a condition or an atomic group")
    return nodes


def _lookaround(direction: int, body: Nodes, wanted: bool) -> Ahead | Behind:
    match body:
        case _ if direction > 0:
            return Ahead(body, wanted)
        case [Character(ranges)]:
            return Behind(ranges, wanted)
    raise UnenforceableError("looks behind by more than one character")


def _anchor(name: str, flags: int) -> Ahead | Behind | Branch:
    if "BOUNDARY" in name:
        word, differ = _members(CATEGORIES["WORD"][0]), "NON" not in name
        return Branch([[Behind(word, was), Ahead([Character(word)], was != differ)] for was in (True, False)])
    other = _outside((10, 11)) if flags & re.MULTILINE and "STRING" not in name else ANY
    return Behind(other, False) if "BEGINNING" in name else Ahead([Character(other)], False)


def _character(kind: str, value: Any, flags: int, wide: bool) -> Ranges:
    if kind == "ANY":
        return ANY if flags & re.DOTALL else _outside(_outside(_members(CATEGORIES["DOT"][wide])))
    items = [(str(code), item) for code, item in value] if kind == "IN" else [("LITERAL", value)]
    negated = kind == "NOT_LITERAL" or items[0][0] == "NEGATE"
    runs: list[tuple[int, int]] = []
    for code, item in items:
        if code == "CATEGORY":
            opposite = "_NOT_" in str(item)
            members = _members(CATEGORIES[str(item).rpartition("_")[2]][wide ^ negated ^ opposite])
            runs += _runs(_outside(members) if opposite else members)
        elif code != "NEGATE":
            first, last = item if code == "RANGE" else (item, item)
            spelled = rf"(?i:[\U{first:08x}-\U{last:08x}])"
            runs += _runs(_members(spelled)) if flags & re.IGNORECASE else [(first, last + 1)]
    outside = _outside(joined(runs))
    return outside if negated else _outside(outside)
