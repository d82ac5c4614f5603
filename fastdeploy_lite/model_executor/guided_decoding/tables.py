"""A constraint as plain data: what `translation` writes in the helper process, and `readers` follow.

Tables have no dead ends. Every shape has a value, and every state of an automaton leads to an end.
"""

from decimal import Decimal

from msgspec import Raw, Struct, msgpack

from fastdeploy_lite.reply_formats import Tags

Ranges = tuple[int, ...]  # of code points: each run's first, and then the first after it
Edges = tuple[tuple[tuple[int, int], ...], ...]  # for each state, its pairs of a label and the next state

ANY: Ranges = (0, 0xD800, 0xE000, 0x110000)
NO_LIMIT = 2**62


class Automaton(Struct, eq=False, array_like=True):
    """It starts in state 0, and may be in several states at once."""

    edges: Edges
    shortest: tuple[int, ...]  # for each state, the fewest steps to an end


class _Shape(Struct, eq=False, array_like=True, tag=True):
    pass


class Keyword(_Shape):
    text: bytes  # null, true or false


class Number(_Shape):
    low: Decimal  # both ends are included
    high: Decimal
    step: Decimal | None
    non_steps: tuple[Decimal, ...]
    excluded: tuple[int | float, ...]
    has_point: bool  # whether it may be written with one
    has_exponent: bool
    listed: tuple[Decimal, ...] = ()  # if any, it is one of these


class Words(_Shape):
    words: tuple[str, ...]  # sorted


class Text(_Shape):
    least: int
    most: int
    automaton: Automaton | None = None  # None: any characters
    classes: tuple[Ranges, ...] = ()  # its labels


class Array(_Shape):
    least: int
    most: int
    automaton: Automaton  # its labels are the items' places
    unique: bool


class Other(Struct, array_like=True):
    """Members whose keys the schema does not name."""

    key: Text
    place: int
    strays: int  # a bit for each of the object's strays that such a member is


class Object(_Shape):
    least: int
    most: int
    named: dict[str, int | None]  # each key's place, or None if it is forbidden; sorted
    required: frozenset[str]
    follows: dict[str, str]  # the required key that must already have been written
    others: tuple[Other, ...]
    strays: int  # a bit for each unnamed member of some kind that it must have


Shape = Keyword | Number | Words | Text | Array | Object


class Part(Struct, array_like=True):
    place: int
    is_json: bool  # if not, the text of a string stands bare
    tags: Tags | None = None  # it is an object, whose members are written in these


class Tables(Struct, array_like=True):
    places: list[Raw]  # for each place where a value can stand, the shapes that it may have
    parts: list[Part]
    frame: str  # an xgrammar structural tag, with a hole for each part. Empty: the one part is all


class Places(dict[int, tuple[Shape, ...]]):
    """Decodes each place at its first use, so that a large schema never holds the step loop up."""

    _decoder = msgpack.Decoder(tuple[Shape, ...])

    def __init__(self, encoded: list[Raw]) -> None:
        self._encoded = encoded

    def __missing__(self, place: int) -> tuple[Shape, ...]:
        return self.setdefault(place, self._decoder.decode(self._encoded[place]))
