"""JSON schemas as EBNF. Whatever the grammar allows is valid; where need be, it allows less than the schema.

xgrammar's own conversion ignores keywords that it cannot combine, and lets raw control characters into
strings that have a length, so a finished reply could be invalid.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations, takewhile
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding import ebnf, regex
from fastdeploy_lite.model_executor.guided_decoding import schema_algebra as algebra
from fastdeploy_lite.model_executor.guided_decoding.ebnf import Expression, Rules, UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.numbers import number_between
from fastdeploy_lite.model_executor.guided_decoding.schema_algebra import Case, Document, Schema, values_of
from fastdeploy_lite.model_executor.guided_decoding.string_formats import FORMATS

QUOTE = ebnf.literal('"')
# Compact or indented, and bounded, or a model could write whitespace for ever.
SPACE = ebnf.either(
    map(
        ebnf.literal, ["", " ", *("\n" + " " * n for n in range(33)), *("\n" + "\t" * n for n in range(1, 9))]
    )
)
LEADING_SPACE = r"[ \n]{0,2}"
MAX_STEP = 100


def json_literal(value: Any) -> str:
    return ebnf.literal(json.dumps(value, ensure_ascii=False))


def schema_to_ebnf(schema: Schema, rules: Rules, *, strict: bool = True, only: Schema = True) -> str:
    """`only` is a further schema that the top value must meet."""
    document = Document(schema, strict=strict)
    expression = _Writer(document, rules).value([schema, only])
    document.check_one_ofs()
    if expression is None:
        raise UnenforceableError("no value meets it")
    return expression


class _Writer:
    def __init__(self, document: Document, rules: Rules) -> None:
        self._document = document
        self._rules = rules
        self._values: dict[frozenset[frozenset[int]], Expression] = {}
        self._recursive: set[Expression] = set()
        # As a recursion, because its masks take a tenth of the time that those of a repeat do.
        self._string_end = end = rules.reserve()
        rules.define(end, f"{QUOTE} | {regex.PLAIN_CHARACTER} {end} | {regex.ESCAPE} {end}")

    def value(self, schemas: Sequence[Schema]) -> Expression:
        cases = self._document.cases(schemas)
        key = frozenset(frozenset(map(id, case)) for case in cases)
        if key in self._values:
            self._recursive.add(self._values[key])
            return self._values[key]
        name = self._values[key] = self._rules.reserve()
        body = ebnf.either(option for case in cases for option in self._options(case))
        if name in self._recursive:
            if body is None:
                raise UnenforceableError("the keyword '$ref' leads back to a schema that no value meets")
            return self._rules.define(name, body)
        self._values[key] = self._rules.share(body)
        return self._values[key]

    def _spaced(self, following: Expression) -> Expression:
        """With what follows: if a rule ended on a space, each mask would check half the vocabulary."""
        return self._rules.share(ebnf.sequence(SPACE, following))

    def _next(self, count: int, item: Expression) -> Expression:
        return ebnf.sequence('","' if count else "", self._spaced(item))

    def _close(self, count: int, bracket: str) -> Expression:
        return self._spaced(ebnf.literal(bracket)) if count else ebnf.literal(bracket)

    def _options(self, case: Case) -> Iterable[Expression]:
        if (listed := self._document.listed_values(case)) is not None:
            return map(json_literal, listed)
        types = algebra.types_of(case)
        # A schema with properties and no type means an object, although it would accept a number.
        if not values_of(case, "type") and (values_of(case, "properties") or values_of(case, "required")):
            types = ["object"]
        writers = {
            "null": lambda case: '"null"',
            "boolean": lambda case: '("true" | "false")',
            "integer": lambda case: None if "number" in types else self._number(case, whole=True),
            "number": lambda case: self._number(case, whole=False),
            "string": self._string,
            "array": self._array,
            "object": self._object,
        }
        return [writers[name](case) for name in types]

    def _number(self, case: Case, *, whole: bool) -> Expression:
        steps = values_of(case, "multipleOf")
        usable = all(step == int(step) > 0 for step in steps) and math.lcm(*map(int, steps)) <= MAX_STEP
        if not usable:
            self._document.refuse("multipleOf", f"must be a whole number up to {MAX_STEP}")
            steps = []
        whole = whole or bool(steps)
        low, high = algebra.number_range(case, whole=whole)
        return number_between(self._rules, low, high, whole=whole, step=math.lcm(*map(int, steps)))

    @contextmanager
    def _blaming(self, keyword: str) -> Iterator[None]:
        try:
            yield
        except UnenforceableError as error:
            self._document.refuse(keyword, str(error))

    def _string(self, case: Case) -> Expression:
        shapes = [("pattern", pattern) for pattern in dict.fromkeys(values_of(case, "pattern"))]
        shapes += [
            ("format", f"^({FORMATS[name]})$")
            for name in dict.fromkeys(map(str, values_of(case, "format")))
            if name in FORMATS
        ]
        if shapes[1:]:
            self._document.refuse(shapes[1][0], f"cannot be combined with a {shapes[0][0]}")
        least, most = algebra.count_range(case, "Length")
        if most is not None and least > most:
            return None
        nodes = [regex.ANYTHING]
        for keyword, pattern in shapes[:1]:
            with self._blaming(keyword):
                nodes = regex.parse(pattern, search=True)
        with self._blaming("minLength"):
            nodes = regex.at_least(nodes, least)
        with self._blaming("maxLength"):
            nodes = regex.at_most(nodes, math.inf if most is None else most)
        if nodes == [regex.ANYTHING]:
            return ebnf.sequence(QUOTE, self._string_end)
        return self._rules.share(ebnf.sequence(QUOTE, regex.to_ebnf(nodes, self._rules, in_json=True), QUOTE))

    def _array(self, case: Case) -> Expression:
        least, most = algebra.count_range(case, "Items")
        if any(values_of(case, "uniqueItems")) and (most is None or most > 1):
            self._document.refuse("uniqueItems")
        layouts = []
        for schema in case:
            items = schema.get("items", True)
            listed = isinstance(items, list)
            layouts.append(
                (items, schema.get("additionalItems", True))
                if listed
                else (schema.get("prefixItems", []), items)
            )
        fixed = max([1, *(len(prefix) for prefix, _ in layouts)])

        def item(index: int) -> Expression:
            if most is not None and index >= most:
                return None
            found = self.value([prefix[index] if index < len(prefix) else rest for prefix, rest in layouts])
            return self._next(index, found)

        tail = ebnf.repeat(
            self._rules.share(item(fixed)),
            max(least - fixed, 0),
            None if most is None else max(most - fixed, 0),
        )
        tail = ebnf.sequence(tail, self._close(fixed, "]"))
        for index in reversed(range(fixed)):
            end = None if index < least else self._close(index, "]")
            tail = ebnf.either([ebnf.sequence(item(index), tail), end])
        return ebnf.sequence('"["', tail)

    def _object(self, case: Case) -> Expression:
        """Named properties come in the schema's order, and then any others."""
        required = algebra.required_names(case)
        names = list(
            dict.fromkeys([*(name for listed in values_of(case, "properties") for name in listed), *required])
        )
        other = self._rules.share(self._other_member(case, names))
        least, most = algebra.count_range(case, "Properties")
        if most is not None and most >= len(names) and other is None:
            most = None
        if least > len(names) + 1 and other:
            self._document.refuse("minProperties", "needs distinct keys that the schema does not name")
            least = 0
        # What may follow, for each number of members written. Numbers past the last one are all alike.
        counts = range(min(len(names), max(least, 1) if most is None else most) + 1)
        tails = [self._others(other, count, least, most) for count in counts]
        for name in reversed(names):
            value = self.value(algebra.property_schemas(case, name))
            if not self._document.accepts(values_of(case, "propertyNames"), name):
                value = None
            member = self._member(ebnf.literal(json.dumps(name, ensure_ascii=False)[1:]), value)
            after = [*tails[1:], tails[-1] if most is None else None]
            tails = [
                self._rules.share(
                    ebnf.either(
                        [
                            ebnf.sequence(self._next(count, QUOTE), member, after[count]),
                            None if name in required else tails[count],
                        ]
                    )
                )
                for count in counts
            ]
        return ebnf.sequence('"{"', tails[0])

    def _others(self, other: Expression, count: int, least: int, most: int | None) -> Expression:
        """Unnamed keys may repeat, so only the first counts towards the least."""
        more = ebnf.repeat(
            self._rules.share(self._next(1, other)), 0, None if most is None else most - count - 1
        )
        some = ebnf.sequence(self._next(count, other), more, self._close(1, "}"))
        return ebnf.either(
            [some if count + 1 >= least else None, self._close(count, "}") if count >= least else None]
        )

    def _member(self, key: Expression, value: Expression) -> Expression:
        return ebnf.sequence(key, '":" " "?', value)

    def _other_member(self, case: Case, names: list[str]) -> Expression:
        """A schema that names properties gets others only if it asks for them."""
        patterns = list(
            dict.fromkeys(pattern for listed in values_of(case, "patternProperties") for pattern in listed)
        )
        key_schemas = values_of(case, "propertyNames")
        if patterns and (key_schemas or not self._cannot_overlap(patterns)):
            self._document.refuse(
                "patternProperties", "has patterns that may overlap, or is beside propertyNames"
            )
        if patterns:
            free = [p for p in patterns if not any(re.search(regex.to_python(p), name) for name in names)]
            return ebnf.either(self._pattern_member(case, pattern) for pattern in free)
        schemas = values_of(case, "additionalProperties")
        if any(values_of(case, "properties")) and not schemas:
            return None
        if key_schemas:
            taken = any(self._document.accepts(key_schemas, name) for name in names)
            return (
                None
                if taken
                else self._member(self.value([*key_schemas, {"type": "string"}]), self.value(schemas))
            )
        value = self.value(schemas)
        return value and self._member(ebnf.sequence(QUOTE, self._key_other_than(names)), value)

    def _pattern_member(self, case: Case, pattern: str) -> Expression:
        schemas = [
            s.get("patternProperties", {}).get(pattern, s.get("additionalProperties", True)) for s in case
        ]
        return self._member(self._string([{"pattern": pattern}]), self.value(schemas))

    def _cannot_overlap(self, patterns: list[str]) -> bool:
        """Whether each two differ in a character at a fixed place."""
        try:
            starts = [
                list(takewhile(lambda node: node[0] == "set", regex.parse(p, search=True))) for p in patterns
            ]
        except UnenforceableError:
            return False
        return all(
            any(ebnf.without(a, b) == a for (_, a), (_, b) in zip(one, other, strict=False))
            for one, other in combinations(starts, 2)
        )

    def _key_other_than(self, names: list[str]) -> Expression:
        """The rest of a key, after the characters that it shares with `names` have been cut off them."""
        if not names:
            return self._string_end
        firsts = dict.fromkeys(name[0] for name in names if name)
        unlike = ebnf.without(regex.ANY, [(ord(first), ord(first)) for first in firsts])
        options = [
            None if "" in names else QUOTE,
            ebnf.sequence(regex.json_character(unlike), self._string_end),
        ]
        for first in firsts:
            rests = [name[1:] for name in names if name[:1] == first]
            options.append(
                ebnf.sequence(regex.json_character([(ord(first), ord(first))]), self._key_other_than(rests))
            )
        return self._rules.share(ebnf.either(options))
