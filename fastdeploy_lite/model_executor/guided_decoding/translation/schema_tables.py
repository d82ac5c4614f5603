"""Writes the places of a JSON schema. A value is allowed by them exactly when it is valid, but for the
order of required properties and for properties that the schema does not declare."""

import math
from collections.abc import Iterator
from functools import reduce
from itertools import pairwise, product
from operator import or_

from fastdeploy_lite.model_executor.guided_decoding.tables import (
    NO_LIMIT,
    Array,
    Keyword,
    Number,
    Object,
    Other,
    Shape,
    Text,
    Words,
)
from fastdeploy_lite.model_executor.guided_decoding.translation.automata import explore
from fastdeploy_lite.model_executor.guided_decoding.translation.case import Case, Goal, Term
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.schema_cases import Cases
from fastdeploy_lite.model_executor.guided_decoding.translation.schema_rewriting import Document, Schema

Tally = tuple[int, tuple[int, ...]]  # an array's items so far, and how many of them each `contains` has met


def add_schema(
    places: list[list[Shape]], schema: Schema, *, strict: bool = True, is_object: bool = False
) -> int:
    """Returns the place of the whole value."""
    # A schema with properties and no type means an object, although it would accept a number.
    if isinstance(schema, dict) and "type" not in schema and schema.keys() & {"properties", "required"}:
        is_object = True
    writer = _Writer(Document(schema, strict=strict), places)
    place = writer.whole((Term(schema), Term({"type": "object"} if is_object else True)))
    if place is None:
        raise UnenforceableError("no value meets it")
    return place


class _Writer:
    def __init__(self, document: Document, places: list[list[Shape]]) -> None:
        self._document = document
        self._cases = Cases(document)
        self._places = places
        self._numbers: dict[frozenset[Case], int] = {}
        self._visited: set[int] = set()
        self._empty: set[int] = set()

    def whole(self, goal: Goal) -> int | None:
        """A place that leads back to itself counts as empty until a pass has found it a value."""
        while True:
            self._visited, self._empty = set(), set()
            place = self._place(goal)
            if not any(self._places[each] for each in self._empty):
                return place

    def _place(self, goal: Goal | None) -> int | None:
        if goal is None:
            return None
        cases = self._cases.of(goal)
        place = self._numbers.setdefault(frozenset(cases), len(self._places))
        if place == len(self._places):
            self._places.append([])
        if place not in self._visited:
            self._visited.add(place)
            self._places[place] = [shape for case in cases for shape in self._shapes(case) if shape]
        if self._places[place]:
            return place
        self._empty.add(place)
        return None

    def _shapes(self, case: Case) -> list[Shape | None]:
        if case.kind in ("array", "object"):
            return [self._array(case) if case.kind == "array" else self._object(case)]
        return [*self._cases.scalars(case)]

    def _array(self, case: Case) -> Array | None:
        least, most = case.count_range("Items")
        counts = [(term.to(term.schema.schema), term.schema) for term in case.inner("contains")]
        # Items past this one are all alike, and the reader counts them.
        last = max(case.prefix, *([least, *(count.start for _, count in counts)] if counts else [0]))
        last += least > last

        def moves(state: Tally) -> Iterator[tuple[int, Tally]]:
            index, tallies = state
            options: list[list[tuple[Goal, int]]] = []
            for (term, count), tally in zip(counts, tallies, strict=True):
                bounded = count.most < NO_LIMIT
                if index < count.start or (tally >= count.least and not bounded):
                    options.append([((), tally)])
                    continue
                missing: Goal = (Term(self._document.opposite(term.schema)),) if bounded else ()
                options.append([(missing, tally), ((term,), tally + 1)][: 1 + (tally < count.most)])
            for chosen in product(*options):
                place = self._place(sum((more for more, _ in chosen), case.item(index)))
                if place is not None:
                    yield place, (min(index + 1, last), tuple(tally for _, tally in chosen))

        def is_end(state: Tally) -> bool:
            tallies = zip(counts, state[1], strict=True)
            return state[0] >= min(least, last) and all(tally >= count.least for (_, count), tally in tallies)

        try:
            automaton = explore((0, (0,) * len(counts)), moves, is_end)
        except UnenforceableError as error:
            raise (
                error if "keyword" in str(error) else UnenforceableError(f"the keyword 'contains' {error}")
            ) from None
        if not automaton or automaton.shortest[0] > most:
            return None
        if case.values("notUniqueItems"):
            self._document.refuse(
                "uniqueItems", "cannot be what tells the branches of a oneOf, not or if apart"
            )
        unique, needed = any(case.values("uniqueItems")), max(least, automaton.shortest[0])
        forced = [place for edges in automaton.edges for place, _ in edges] if unique and needed > 1 else []
        if any(sum(map(_variety, self._places[place])) < needed for place in forced):
            self._document.refuse("uniqueItems", f"needs {needed} items, and one has fewer possible values")
            unique = False
        return Array(least, most, automaton, unique)

    def _object(self, case: Case) -> Object | None:
        least, most = case.count_range("Properties")
        names, others = set(case.names), []
        strays = case.values("some")
        for (key, value), bits in product(self._cases.other_members(case), range(2 ** len(strays))):
            chosen = [stray for bit, stray in enumerate(strays) if bits >> bit & 1]
            if (
                place := self._place(value + tuple(Term(each, quiet=True) for _, each in chosen))
            ) is not None:
                for shape in self._cases.keys(key + tuple(Term(each, quiet=True) for each, _ in chosen)):
                    if isinstance(shape, Words):
                        names.update(shape.words)
                    elif isinstance(shape, Text):
                        others.append(Other(shape, place, bits))
        named = {name: self._place(self._cases.member(case, name)) for name in sorted(names)}
        if any(named[name] is None for name in case.required) or max(least, len(case.required)) > most:
            return None
        if not others and sum(place is not None for place in named.values()) < least:
            return None
        needed = 2 ** len(strays) - 1
        if reduce(or_, (other.strays for other in others), 0) < needed or len(case.required + strays) > most:
            return None
        return Object(least, most, named, frozenset(case.required), _order(case), tuple(others), needed)


def _order(case: Case) -> dict[str, str]:
    """The properties that one schema both lists and requires come in the order of its list."""
    follows: dict[str, str] = {}
    placed: set[str] = set()
    for term in case.terms:
        required = set() if term.quiet else set(term.schema.get("required", ())) - placed
        chain = [name for name in term.schema.get("properties", ()) if name in required]
        follows |= {name: before for before, name in pairwise(chain)}
        placed.update(chain)
    return follows


def _variety(shape: Shape) -> float:
    """At most how many values it has."""
    match shape:
        case Keyword():
            return 1
        case Words():
            return len(shape.words)
        case Number() if shape.listed or shape.step:
            return len(shape.listed) or float((shape.high - shape.low) / (shape.step or 1)) + 1
    return math.inf
