"""Whether a reply is right: its final answer, or its tool calls."""

import json
import re
from fractions import Fraction
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:/[1-9]\d*(?![\d.]\d))?")
RESULT = re.compile(rf"=\s*({NUMBER.pattern})(?![\d.]*\s*(?:[-+/\u00d7]|\d))")
BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
STATED = re.compile(r"(?i)(?:\banswer\b[*\s]*(?:is\b|:|=)|final answer\b|^####(?= *\S+$))[*:\s]*(.+)", re.M)
BOLD = re.compile(r"\*\*(.+?)\*\*")


def _plain(text: str) -> str:
    """Without the ways in which LaTeX and people dress up a number."""
    text = re.sub(r"\\[dt]?frac\s*\{(\d+)\}\s*\{(\d+)\}", r"\1/\2", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\d)(?:,\\!|,|\{,\}|\\,)(?=\d{3}(?!\d))", "", text)
    return re.sub(r"\\[a-z]+|[\\$€£*{}`]", "", text).strip()


def _words(text: str) -> str:
    return " ".join(_plain(text).casefold().split()).strip(" .!\"'()")


def final_answer(text: str, *, numeric: bool, cut_off: bool = False) -> str | None:
    """What a reply gives as its answer. One that was cut off counts only if it stated an answer outright."""
    last_line = text.strip().rpartition("\n")[2]
    stated = [*reversed(BOXED.findall(text)), *reversed(STATED.findall(text))]
    if not numeric:
        return next(filter(None, map(_words, stated if cut_off else [*stated, last_line])), None)
    for phrase in stated if cut_off else [*stated, *reversed(BOLD.findall(last_line))]:
        emphasised = [each for each in BOLD.findall(phrase) if NUMBER.search(each)]
        if found := NUMBER.search(_plain((emphasised or [phrase])[-1].rpartition("=")[2])):
            return found[0]
    if cut_off:
        return None
    # In "she pays $28 for 10 gallons", the answer is the number that was worked out.
    closing = {_value(number) for number in NUMBER.findall(_plain(last_line))}
    results = [number for number in RESULT.findall(_plain(text)) if _value(number) in closing]
    return next(reversed(results or NUMBER.findall(_plain(text))), None)


def _value(number: str) -> Fraction:
    top, _, bottom = number.partition("/")
    return Fraction(top) / Fraction(bottom or 1)


def is_right(text: str, expected: str, *, cut_off: bool = False) -> bool:
    number = NUMBER.fullmatch(_plain(expected).rstrip("%."))
    given = final_answer(text, numeric=bool(number), cut_off=cut_off)
    return given is not None and (_value(given) == _value(number[0]) if number else given == _words(expected))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())


def _is_accepted(value: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return isinstance(value, dict) and _fields_are_accepted(value, accepted)
    if isinstance(accepted, list):
        return (
            isinstance(value, list)
            and len(value) == len(accepted)
            and all(map(_is_accepted, value, accepted))
        )
    if isinstance(accepted, str):
        return isinstance(value, str) and _letters(value) == _letters(accepted)
    return bool(value == accepted) and isinstance(value, bool) == isinstance(accepted, bool)


def _fields_are_accepted(given: dict[str, Any], accepted: dict[str, list[Any]]) -> bool:
    """Each field lists its accepted values, with "" among them if it may be left out."""
    return given.keys() <= accepted.keys() and all(
        any(_is_accepted(given[name], each) for each in values) if name in given else "" in values
        for name, values in accepted.items()
    )


def calls_are_right(calls: list[dict[str, str]], expected: list[dict[str, Any]]) -> bool:
    """Whether the calls can be paired off with the expected ones, in any order."""
    if not calls or len(calls) != len(expected):
        return len(calls) == len(expected)
    try:
        arguments = json.loads(calls[0]["arguments"])
    except ValueError:
        return False
    return any(
        calls[0]["name"] == each["name"]
        and _is_accepted(arguments, each["arguments"])
        and calls_are_right(calls[1:], expected[:place] + expected[place + 1 :])
        for place, each in enumerate(expected)
    )
