"""Multiplies a value's schemas out into cases, each of one type and without combinators."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.readers.strings import holds
from fastdeploy_lite.model_executor.guided_decoding.tables import Shape, Text, Words
from fastdeploy_lite.model_executor.guided_decoding.translation.case import Case, Goal, Term
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.scalars import scalar_shapes
from fastdeploy_lite.model_executor.guided_decoding.translation.schema_rewriting import Core, Document

MAX_CASES = 4096
TOO_MANY = f"multiplies with the schema's other choices to over {MAX_CASES:,} cases"
KINDS = ("null", "boolean", "number", "string", "array", "object")
LOOK_DEPTH = 4
STRING = Term(Core(type=["string"]))


class Cases:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._choices: dict[Term, list[Goal] | None] = {}
        self._cases: dict[frozenset[Term], list[Case]] = {}
        self._open: set[frozenset[Term]] = set()
        self.scalars = cache(lambda case: scalar_shapes(case, document))

    def of(self, goal: Goal) -> list[Case]:
        """A value meets all of the goal exactly when it meets one of these. Some may have no value."""
        key = frozenset(goal)
        if key not in self._cases:
            self._open.add(key)
            self._cases[key] = [
                settled
                for terms in self._multiply(goal)
                for kind in KINDS
                if self._may_exist(case := Case(kind, terms))
                for settled in self._without_nots(case)
            ]
            self._open.discard(key)
            if len(self._cases[key]) > MAX_CASES:
                raise UnenforceableError(f"the keyword 'anyOf' or 'oneOf' {TOO_MANY}")
        return self._cases[key]

    def keys(self, goal: Goal) -> list[Shape]:
        return [shape for case in self.of((STRING, *goal)) for shape in self.scalars(case)]

    def allows_key(self, goal: Goal, name: str) -> bool:
        return not goal or any(isinstance(key, Words | Text) and holds(key, name) for key in self.keys(goal))

    def member(self, case: Case, name: str) -> Goal | None:
        """What an object asks of the value under this key, or None if it cannot have the key."""
        matched = {pattern for pattern in case.key_patterns if self.allows_key((_pattern(pattern),), name)}
        return case.member(name, matched) if self.allows_key(case.inner("propertyNames"), name) else None

    def other_members(self, case: Case) -> Iterator[tuple[Goal, Goal]]:
        """What is asked of the key and of the value, for each set of patterns that a key can match."""
        groups: list[tuple[Goal, set[str]]] = [(case.inner("propertyNames"), set())]
        for pattern in case.key_patterns:
            split = [((*key, _pattern(pattern)), matched | {pattern}) for key, matched in groups]
            split += [((*key, _pattern(pattern, "notPattern")), matched) for key, matched in groups]
            groups = [(key, matched) for key, matched in split if self.keys(key)]
        for key, matched in groups:
            if (value := case.member(None, matched)) is not None:
                yield key, value

    def _multiply(self, goal: Iterable[Term]) -> list[Goal]:
        product: list[Goal] = [()]
        for term in goal:
            choices = self._choices_of(term)
            if len(product) * len(choices) > MAX_CASES and min(len(product), len(choices)) > 1:
                raise UnenforceableError(f"the keyword 'anyOf', 'oneOf', 'if' or 'dependencies' {TOO_MANY}")
            product = [tuple(dict.fromkeys(one + other)) for one in product for other in choices]
        return product

    def _choices_of(self, term: Term) -> list[Goal]:
        if term not in self._choices:
            self._choices[term] = None
            core = self._document.core(term.schema)
            own = (term.to(core),) if core.keys() - {"allOf", "anyOf"} else ()
            if "anyOf" in core:
                found = _merged([each for part in core["anyOf"] for each in self._choices_of(term.to(part))])
            else:
                found = self._multiply(map(term.to, core.get("allOf", ())))
            self._choices[term] = [own + each for each in found]
        if (choices := self._choices[term]) is None:
            raise UnenforceableError("the keyword '$ref' leads back to itself")
        return choices

    def _without_nots(self, whole: Case) -> Iterable[Case]:
        """They come last, since only the whole case says which keys an object may have."""
        settled: dict[frozenset[Term], Case] = {}
        pending: list[tuple[Case, list[Any]]] = [(whole, _nots(whole.terms))]
        for _ in range(MAX_CASES * 16):
            if not pending:
                return settled.values()
            case, nots = pending.pop()
            if (named := self._named_strays(case)) is not None:
                pending += [(each, nots) for each in named]
            elif not nots:
                settled[frozenset(case.terms)] = case
            elif any(map(self._may_exist, map(case.beside, self._choices_of(Term(nots[0], quiet=True))))):
                pending += [(each, nots[1:] + more) for each, more in self._failing(case, nots[0])]
            else:
                pending.append((case, nots[1:]))
            if len(settled) > MAX_CASES:
                break
        self._document.refuse("oneOf", f"or 'not' {TOO_MANY}")
        return [whole]

    def _failing(self, case: Case, schema: Any) -> Iterator[tuple[Case, list[Any]]]:
        """Each way in which a value of the case can fail the schema, with what it must then fail too."""
        for terms in self._choices_of(Term(self._document.negation(schema), quiet=True)):
            if self._may_exist(narrower := case.beside(terms)):
                yield narrower, _nots(terms)

    def _named_strays(self, case: Case) -> list[Case] | None:
        """`some` member is one with a name, or else a stray. None: only strays are asked for."""
        for term in case.terms:
            if names := "some" in term.schema and self._names_for(case, term):
                key, value = term.schema["some"]
                options = [Core(required=[name], properties={name: value}) for name in names]
                options.append(Core(some=(Core(notEnum=frozenset(names), allOf=[key]), value)))
                rest = Case(case.kind, tuple(each for each in case.terms if each != term))
                return list(filter(self._may_exist, (rest.beside((term.to(each),)) for each in options)))
        return None

    def _names_for(self, case: Case, some: Term) -> list[str]:
        wanted = some.to(some.schema["some"][0])
        keys = (shape for key, _ in self.other_members(case) for shape in self.keys((*key, wanted)))
        listed = [word for shape in keys if isinstance(shape, Words) for word in shape.words]
        return [name for name in dict.fromkeys(case.names + listed) if self.allows_key((wanted,), name)]

    def _may_exist(self, case: Case) -> bool:
        """False only if it is certain that no value meets the case."""
        if not case.fits_its_kind:
            return False
        if case.kind not in ("array", "object"):
            return bool(self.scalars(case))
        least, most = case.count_range("Items" if case.kind == "array" else "Properties")
        if case.kind == "array":
            if least > most or (any(case.values("uniqueItems")) and case.values("notUniqueItems")):
                return False
            return all(self._may_be_met(case.item(index)) for index in range(min(least, case.prefix + 1)))
        if max(least, len(case.required)) > most:
            return False
        for some in (term for term in case.terms if "some" in term.schema):
            key, value = map(some.to, some.schema["some"])
            if not (self._names_for(case, some) or self._may_have_other(case, (key,), (value,))):
                return False
        if least > len(case.required) and not self._may_have_other(case, (), ()):
            members = (self.member(case, name) for name in case.names)
            if sum(goal is not None and self._may_be_met(goal) for goal in members) < least:
                return False
        goals = [self.member(case, name) for name in case.required]
        return None not in goals and all(map(self._may_be_met, filter(None, goals)))

    def _may_have_other(self, case: Case, key: Goal, value: Goal) -> bool:
        others = self.other_members(case)
        return any(self.keys(own + key) and self._may_be_met(goal + value) for own, goal in others)

    def _may_be_met(self, goal: Goal) -> bool:
        key = frozenset(goal)
        if key not in self._cases and (key in self._open or len(self._open) > LOOK_DEPTH):
            return True
        return bool(self.of(goal))


@cache
def _pattern(pattern: str, keyword: str = "pattern") -> Term:
    return Term(Core({keyword: pattern}))


def _nots(terms: Goal) -> list[Any]:
    return [schema for term in terms for schema in term.schema.get("not", ())]


def _merged(choices: list[Goal]) -> list[Goal]:
    """Choices that only list values become one, however many there are."""
    lists = [each for each in choices if len(each) == 1 and each[0].schema.keys() == {"enum"}]
    if len(lists) < 2:
        return choices
    values = frozenset().union(*(term.schema["enum"] for (term,) in lists))
    merged = set(lists)
    return [(lists[0][0].to(Core(enum=values)),), *(each for each in choices if each not in merged)]
