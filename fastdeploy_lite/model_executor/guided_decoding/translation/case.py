"""Rewritten schemas that all hold for one value, and what they ask together."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding.tables import NO_LIMIT


@dataclass(frozen=True, eq=False, slots=True)
class Term:
    schema: Any
    quiet: bool = False  # it comes from a `not`, so it judges a value but declares no property

    def __hash__(self) -> int:
        return id(self.schema) + self.quiet

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self.schema is other.schema and self.quiet == other.quiet

    def to(self, schema: Any) -> "Term":
        return Term(schema, self.quiet)


Goal = tuple[Term, ...]  # all hold at once


@dataclass(frozen=True)
class Case:
    kind: str  # a JSON type, of which integer is none
    terms: Goal

    def beside(self, terms: Goal) -> "Case":
        return Case(self.kind, tuple(dict.fromkeys(self.terms + terms)))

    def values(self, keyword: str) -> list[Any]:
        return [term.schema[keyword] for term in self.terms if keyword in term.schema]

    def inner(self, keyword: str) -> Goal:
        return tuple(term.to(term.schema[keyword]) for term in self.terms if keyword in term.schema)

    def count_range(self, noun: str) -> tuple[int, int]:
        least, most = max([0, *self.values("min" + noun)]), min([NO_LIMIT, *self.values("max" + noun)])
        return int(min(least, NO_LIMIT)), int(most)

    @property
    def fits_its_kind(self) -> bool:
        names = {"number", "integer"} if self.kind == "number" else {self.kind}
        listed = self.kind in ("array", "object") and self.values("enum")
        return not listed and all(names.intersection(types) for types in self.values("type"))

    @property
    def prefix(self) -> int:
        return max(map(len, self.values("prefixItems")), default=0)

    def item(self, index: int) -> Goal:
        layouts = ((term, term.schema.get("prefixItems", ())) for term in self.terms)
        return _needed(
            term.to(prefix[index] if index < len(prefix) else term.schema.get("items", True))
            for term, prefix in layouts
        )

    @cached_property
    def required(self) -> list[str]:
        return self._gathered("required")

    @cached_property
    def names(self) -> list[str]:
        return self._gathered("properties", "required")

    @cached_property
    def key_patterns(self) -> list[str]:
        return self._gathered("patternProperties")

    def member(self, name: str | None, matched: set[str]) -> Goal | None:
        """For a key that matches these patterns. A schema that names properties gets others only if it
        asks for them."""
        if self._declared is not None and name not in self._declared[0] and not matched & self._declared[1]:
            return None
        found: list[Term] = []
        for term in self.terms:
            patterns = term.schema.get("patternProperties", {})
            own = [schema for pattern, schema in patterns.items() if pattern in matched]
            if name in term.schema.get("properties", ()):
                own.append(term.schema["properties"][name])
            found += map(term.to, own or [term.schema.get("additionalProperties", True)])
        return _needed(found)

    @cached_property
    def _declared(self) -> tuple[set[str], set[str]] | None:
        stated = Case(self.kind, tuple(term for term in self.terms if not term.quiet))
        if stated.values("additionalProperties") or not any(stated.values("properties")):
            return None
        return set(stated.names), set(stated.key_patterns)

    def _gathered(self, *keywords: str) -> list[str]:
        return list(dict.fromkeys(name for each in keywords for names in self.values(each) for name in names))


def _needed(terms: Any) -> Goal:
    return tuple(dict.fromkeys(term for term in terms if term.schema is not True))
