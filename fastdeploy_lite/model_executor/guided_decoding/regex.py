"""Regular expressions as EBNF, for plain text or for the inside of a JSON string.

xgrammar's own conversion drops lookarounds and lengths with a warning, which would let invalid text through.
Where Python and ECMAScript read a class differently, only what both accept is written.
"""

import json
import math
import re
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding import ebnf
from fastdeploy_lite.model_executor.guided_decoding.ebnf import Expression, Ranges, Rules, UnenforceableError

_parser = import_module("re._parser" if sys.version_info >= (3, 11) else "sre_parse")

Node = tuple[str, Any]  # "set": ranges; "branch": sequences; "repeat": (least, most, sequence)
Sequence = list[Node]

ANY: Ranges = [(0, 0xD7FF), (0xE000, 0x10FFFF)]
NON_ASCII: Ranges = [(128, 0x10FFFF)]
NEEDS_ESCAPE: Ranges = [(0, 31), (34, 34), (92, 92)]
LINE_BREAKS: Ranges = [(10, 10), (13, 13), (0x2028, 0x2029)]
# What each dialect is sure to count as a member, and what either might.
DIGIT: Ranges = [(48, 57)]
WORD: Ranges = [(48, 57), (65, 90), (95, 95), (97, 122)]
SPACE: Ranges = [(9, 13), (32, 32)]
RARE_SPACE: Ranges = [(code, code) for code in range(0xFF00) if chr(code).isspace() or code == 0xFEFF]
CATEGORIES = {
    "DIGIT": (DIGIT, DIGIT + NON_ASCII),
    "WORD": (WORD, WORD + NON_ASCII),
    "SPACE": (SPACE, RARE_SPACE),
}
ANCHORS = {"AT_BEGINNING": 0, "AT_BEGINNING_STRING": 0, "AT_END": -1, "AT_END_STRING": -1}
SHORT_REPEAT = 16
ANYTHING: Node = ("repeat", (0, math.inf, [("set", ANY)]))


def to_python(pattern: str) -> str:
    """ECMAScript names a group without the P."""
    return re.sub(r"(?<!\\)\(\?<(?=[A-Za-z_])", "(?P<", pattern)


def parse(pattern: str, *, search: bool = False) -> Sequence:
    """With `search`, a side that has no anchor may be any text, as in a JSON schema."""
    try:
        parsed = _parser.parse(to_python(pattern))
    except (re.error, OverflowError) as error:
        raise UnenforceableError(f"is not a regular expression that can be read ({error})") from None
    if parsed.state.flags & ~(re.UNICODE | re.VERBOSE | re.ASCII):
        raise UnenforceableError("has flags")
    anchors: set[int] = set()
    nodes = _read(parsed, {0, -1}, anchors)
    return [ANYTHING] * (search and 0 not in anchors) + nodes + [ANYTHING] * (search and -1 not in anchors)


def _read(items: Any, edges: set[int], anchors: set[int]) -> Sequence:
    """`edges` says which ends of `items` are ends of the whole text."""
    nodes: Sequence = []
    for index, (code, value) in enumerate(items):
        kind, mine = str(code), edges & {index, index - len(items)}
        if kind == "AT" and ANCHORS.get(str(value)) in mine:
            anchors.add(ANCHORS[str(value)])
        elif kind in ("LITERAL", "NOT_LITERAL", "IN", "ANY"):
            nodes.append(("set", _members(kind, value)))
        elif kind == "BRANCH":
            nodes.append(("branch", [_read(option, mine, anchors) for option in value[1]]))
        elif kind == "SUBPATTERN" and not any(value[1:3]):
            nodes += _read(value[3], mine, anchors)
        elif kind in ("MAX_REPEAT", "MIN_REPEAT"):
            least, most, body = value
            inner = _read(body, mine if most == 1 else set(), anchors)
            nodes.append(("repeat", (least, math.inf if most == _parser.MAXREPEAT else most, inner)))
        else:
            raise UnenforceableError(
                "has a lookaround, a back-reference, a word boundary, flags or an inner anchor"
            )
    return nodes


def _members(kind: str, value: Any) -> Ranges:
    if kind == "ANY":
        return ebnf.without(ANY, LINE_BREAKS)
    items = [(str(code), item) for code, item in value] if kind == "IN" else [("LITERAL", value)]
    negated = kind == "NOT_LITERAL" or items[0][0] == "NEGATE"
    listed: Ranges = []
    for code, item in items:
        if code == "CATEGORY":
            opposite = "_NOT_" in str(item)
            members = CATEGORIES[str(item).rpartition("_")[2]][negated != opposite]
            listed += ebnf.without(ANY, members) if opposite else members
        elif code != "NEGATE":
            listed.append(item if code == "RANGE" else (item, item))
    outside = ebnf.without(ANY, listed)
    return outside if negated else ebnf.without(ANY, outside)


def width(nodes: Iterable[Node]) -> tuple[float, float]:
    shortest = longest = 0.0
    for kind, value in nodes:
        low = high = 1.0
        if kind == "branch":
            lows, highs = zip(*map(width, value), strict=True)
            low, high = min(lows), max(highs)
        elif kind == "repeat":
            low, high = width(value[2])
            low, high = low * value[0], high * value[1] if high and value[1] else 0
        shortest, longest = shortest + low, longest + high
    return shortest, longest


def at_least(nodes: Sequence, length: int) -> Sequence:
    """A part of the language that is long enough: the last repeat that can makes up the difference."""
    missing = length - width(nodes)[0]
    if missing <= 0:
        return nodes
    for index, (kind, value) in reversed(list(enumerate(nodes))):
        if kind == "repeat" and (unit := width(value[2])[0]):
            least = value[0] + math.ceil(missing / unit)
            if least <= value[1]:
                return [*nodes[:index], (kind, (least, *value[1:])), *nodes[index + 1 :]]
    raise UnenforceableError("cannot be combined with this pattern or format")


def at_most(nodes: Sequence, length: float) -> Sequence:
    """A part of the language that is short enough: the spare length is shared among the parts that vary."""
    shortest, longest = width(nodes)
    if longest <= length:
        return nodes
    if shortest > length:
        raise UnenforceableError("cannot be combined with this pattern or format")
    spare, widths, fitted = length - shortest, [width([node]) for node in nodes], list(nodes)
    varying = sorted((high - low, index) for index, (low, high) in enumerate(widths) if high > low)
    for done, (_, index) in enumerate(varying):
        (kind, value), low = nodes[index], widths[index][0]
        room = low + spare // (len(varying) - done)
        if kind == "branch":
            fitted[index] = (kind, [at_most(option, room) for option in value if width(option)[0] <= room])
        else:
            least, most, body = value
            unit, longest_unit = width(body)
            typical = min(longest_unit, max(unit, 1, room / 4))
            most = min(most, max(least, int(room // typical), room >= max(unit, 1)))
            fitted[index] = (kind, (least, int(most), at_most(body, room // most) if most else body))
        spare -= width([fitted[index]])[1] - low
    return fitted


def to_ebnf(nodes: Sequence, rules: Rules, *, in_json: bool = False) -> Expression:
    def write(node: Node) -> Expression:
        kind, value = node
        if kind == "set":
            return json_character(value) if in_json else ebnf.character_class(value)
        if kind == "branch":
            return ebnf.either(to_ebnf(option, rules, in_json=in_json) for option in value)
        least, most, body = value
        unit = to_ebnf(body, rules, in_json=in_json)
        if [kind for kind, _ in body] != ["set"] or most <= SHORT_REPEAT:
            return ebnf.repeat(unit, least, None if most == math.inf else most)
        # A long exact count is quick only for a single class, so it goes without escapes.
        counted = (
            ebnf.character_class(ebnf.without(body[0][1], NEEDS_ESCAPE))
            if in_json and least > SHORT_REPEAT
            else None
        )
        rest = (
            ebnf.repeat(unit, 0, None)
            if most == math.inf
            else rules.limited(unit, most - least)
            if most > least
            else ""
        )
        return ebnf.sequence(ebnf.repeat(counted or unit, least, least), rest)

    return ebnf.sequence(*map(write, nodes))


def json_character(ranges: Ranges) -> Expression:
    return ebnf.either(_json_forms(ranges))


def _json_forms(ranges: Ranges) -> tuple[Expression, Expression]:
    """These characters as JSON writes them: those that stand as they are, and those that must be escaped."""
    plain = ebnf.character_class(ebnf.without(ranges, NEEDS_ESCAPE))
    escaped = [
        json.dumps(character)[2:-1]
        for character in '"\\\b\f\n\r\t'
        if any(low <= ord(character) <= high for low, high in ranges)
    ]
    letters = ebnf.character_class([(ord(letter), ord(letter)) for letter in escaped])
    return plain, ebnf.sequence(ebnf.literal("\\"), letters)


PLAIN_CHARACTER, ESCAPE = _json_forms(ANY)
