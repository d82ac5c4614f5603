"""Writes xgrammar's EBNF. An expression is a string, and None is one that matches nothing."""

from collections.abc import Iterable

Expression = str | None
Ranges = list[tuple[int, int]]  # of code points, with both ends included

EMPTY = '""'


class UnenforceableError(ValueError):
    """A constraint that a grammar cannot be held to. The message names it."""


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\U{code:08x}"


def literal(text: str) -> str:
    return '"' + "".join(_escaped(ord(character)) for character in text) + '"'


def character_class(ranges: Ranges) -> Expression:
    return (
        "[" + "".join(f"{_escaped(low)}-{_escaped(high)}" for low, high in ranges) + "]" if ranges else None
    )


def without(ranges: Ranges, removed: Ranges) -> Ranges:
    for start, end in removed:
        pieces = [
            piece
            for low, high in ranges
            for piece in ((low, min(high, start - 1)), (max(low, end + 1), high))
        ]
        ranges = [(low, high) for low, high in pieces if low <= high]
    return ranges


def sequence(*parts: Expression) -> Expression:
    return None if None in parts else " ".join(filter(None, parts)) or EMPTY


def either(options: Iterable[Expression]) -> Expression:
    possible = list(dict.fromkeys(filter(None, options)))
    return f"({' | '.join(possible)})" if len(possible) > 1 else next(iter(possible), None)


def repeat(part: Expression, least: int, most: int | None) -> Expression:
    if most is not None and most < least:
        return None
    if part is None or most == 0:
        return None if least else EMPTY
    shorthand = {(0, None): "*", (1, None): "+", (0, 1): "?", (1, 1): ""}
    return f"({part})" + shorthand.get((least, most), f"{{{least},{'' if most is None else most}}}")


class Rules:
    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._limits: dict[str, str] = {}

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        name = f"r{len(self._bodies)}"
        self._bodies[name] = EMPTY
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = body
        return name

    def share(self, body: Expression) -> Expression:
        """One rule for equal bodies, so that their masks are computed once."""
        if body is not None and body not in self._names:
            self._names[body] = self.define(self.reserve(), body)
        return body and self._names[body]

    def limited(self, unit: Expression, most: int) -> Expression:
        """Up to `most` characters of `unit`s. A counted repeat would take seconds to compile, or to mask."""
        body = repeat(unit, 0, None)
        key = f"[max_chars={most}] ::= {body}"
        if key not in self._names:
            self._names[key] = name = self.define(self.reserve(), str(body))
            self._limits[name] = f"[max_chars={most}]"
        return self._names[key]

    def text(self, root: str) -> str:
        return "".join(
            f"{name}{self._limits.get(name, '')} ::= {body}\n"
            for name, body in {"root": root, **self._bodies}.items()
        )
