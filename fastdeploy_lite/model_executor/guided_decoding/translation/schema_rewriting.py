"""Rewrites a JSON schema of any draft in a few core keywords, in which it can also be negated.

Most keep their names. The others are:
- `not`, which is a list of schemas, and `enum`, which has only scalars, in their frozen form;
- `notEnum`, `notPattern`, `notMultipleOf` and `notUniqueItems`;
- `contains`, which is a `Count`, and `some`, which is the schemas of the key and value of some one member.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastdeploy_lite.model_executor.guided_decoding.tables import NO_LIMIT
from fastdeploy_lite.model_executor.guided_decoding.translation.references import References
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.regex_syntax import parse
from fastdeploy_lite.model_executor.guided_decoding.translation.string_formats import FORMATS, LONGEST

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NUMBER, SUBSCHEMA = (int, float), (dict, bool)
COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}  # each with its opposite
BOUNDS |= {opposite: bound for bound, opposite in BOUNDS.items()}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNCHANGED: dict[str, Any] = {
    **dict.fromkeys(
        [*BOUNDS, "multipleOf", *(end + noun for end in ("min", "max") for noun in COUNTED)], NUMBER
    ),
    **dict.fromkeys(["required", "prefixItems"], list),
    **dict.fromkeys(["properties", "patternProperties"], dict),
    **dict.fromkeys(["additionalProperties", "propertyNames"], SUBSCHEMA),
    **{"pattern": str, "uniqueItems": bool, "items": (*SUBSCHEMA, list), "type": (str, list)},
}
KEYWORD_TYPES: dict[str, Any] = UNCHANGED | {
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf"], list),
    **dict.fromkeys(["not", "if", "then", "else", "contains", "additionalItems"], SUBSCHEMA),
    **dict.fromkeys(["minContains", "maxContains"], NUMBER),
    **dict.fromkeys(DEPENDENCIES, dict),
    "$ref": str,
}
# Keywords that neither has are annotations, as the specification says.
UNENFORCEABLE = (
    "unevaluatedItems",
    "unevaluatedProperties",
    "$dynamicRef",
    "$recursiveRef",
    "divisibleBy",
    "extends",
    "disallow",
)


class Core(dict[str, Any]):
    """A schema that is already rewritten. Those inside it may not be."""


class Count(NamedTuple):
    """How many of the items from `start` on meet the schema."""

    schema: Schema
    least: int
    most: int = NO_LIMIT
    start: int = 0


def none_of(*schemas: Schema) -> Core:
    return Core({"not": list(schemas)})


def _frozen(scalar: Any) -> Any:
    """In Python, true would equal 1."""
    return json.dumps(scalar).encode() if scalar is None or isinstance(scalar, bool) else scalar


def _one_among(values: list[Any]) -> Core:
    scalars = Core(enum=frozenset(_frozen(each) for each in values if not isinstance(each, dict | list)))
    options = []
    for value in values:
        if isinstance(value, list):
            items = [_one_among([item]) for item in value]
            options.append(Core(type=["array"], prefixItems=items, minItems=len(value), maxItems=len(value)))
        elif isinstance(value, dict):
            members = {name: _one_among([member]) for name, member in value.items()}
            keys = Core(required=list(value), maxProperties=len(value))
            options.append(Core(type=["object"], properties=members, allOf=[keys]))
    return Core(anyOf=[scalars, *options]) if options else scalars


class Document:
    """A whole schema. Unless it is `strict`, a keyword that cannot be enforced is ignored."""

    def __init__(self, root: Schema, *, strict: bool) -> None:
        self._strict = strict
        self._dialect = str(root.get("$schema")) if isinstance(root, dict) else ""
        self._references = References(root, self._dialect)
        self.integers_have_exponents = "draft-04" not in self._dialect
        self._made: dict[tuple[int, Any], tuple[Any, Core]] = {}

    def refuse(self, keyword: str, why: str = "cannot be enforced") -> None:
        if self._strict:
            raise UnenforceableError(f"the keyword {keyword!r} {why}")

    def core(self, schema: Schema) -> Core:
        return schema if isinstance(schema, Core) else self._once(self._rewrite, schema)

    def negation(self, schema: Schema) -> Core:
        return self._once(self._negate, schema)

    def opposite(self, schema: Schema) -> Core:
        """Like the negation, but left to be worked out beside the other schemas of its value."""
        return self._once(none_of, schema)

    def _once(self, make: Callable[[Schema], Core], schema: Schema) -> Core:
        """Schemas are told apart by identity, which is what ends a recursion."""
        if (id(schema), make) not in self._made:
            self._made[id(schema), make] = schema, make(schema)  # holding the schema keeps its id its own
        return self._made[id(schema), make][1]

    def _rewrite(self, given: Schema) -> Core:
        if isinstance(given, bool):
            return Core() if given else Core(type=[])
        schema = self._checked(given)
        core = Core({keyword: value for keyword, value in schema.items() if keyword in UNCHANGED})
        if isinstance(core.get("type"), str):
            core["type"] = [core["type"]]
        if isinstance(core.get("items"), list):
            core |= {"prefixItems": core["items"], "items": schema.get("additionalItems", True)}
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(core.get(flag), bool) and core.pop(flag) and bound in core:  # draft 4
                core[flag] = core.pop(bound)
        if "contains" in schema:
            least, most = int(schema.get("minContains", 1)), int(schema.get("maxContains", NO_LIMIT))
            core["contains"] = Count(schema["contains"], least, most)
        if parts := list(self._parts(schema, given)):
            core["allOf"] = parts
        return core

    def _parts(self, schema: dict[str, Any], given: dict[str, Any]) -> Iterator[Schema]:
        if "$ref" in schema:
            yield self._resolve(given)
        yield from schema.get("allOf", [])
        if "const" in schema:
            yield _one_among([schema["const"]])
        if "enum" in schema:
            yield _one_among(schema["enum"])
        if (name := str(schema.get("format"))) in FORMATS:
            yield Core(pattern=f"^({FORMATS[name]})$", maxLength=LONGEST.get(name, NO_LIMIT))
        if "not" in schema:
            yield none_of(schema["not"])
        if "anyOf" in schema:
            yield Core(anyOf=schema["anyOf"])
        if "oneOf" in schema:
            yield self._exactly_one(schema["oneOf"])
        if "if" in schema:
            met = Core(allOf=[none_of(none_of(schema["if"])), schema.get("then", True)])
            yield Core(anyOf=[met, Core(allOf=[none_of(schema["if"]), schema.get("else", True)])])
        for keyword in DEPENDENCIES:
            for name, needs in schema.get(keyword, {}).items():
                more = needs if isinstance(needs, SUBSCHEMA) else {"required": needs}
                absent = none_of(Core(type=["object"], required=[name]))
                yield Core(anyOf=[absent, Core(allOf=[none_of(absent), more])])

    def _checked(self, schema: Any) -> dict[str, Any]:
        if not isinstance(schema, dict):
            raise UnenforceableError(f"{str(schema)[:40]!r} stands where a schema should")
        if "$ref" in schema and "draft-0" in self._dialect:
            schema = {"$ref": schema["$ref"]}
        kept = {}
        for keyword, value in schema.items():
            try:
                _check(keyword, value)
                kept[keyword] = value
            except UnenforceableError as error:
                self.refuse(keyword, str(error))
        return kept

    def _resolve(self, schema: dict[str, Any]) -> Any:
        if (target := self._references.target(schema)) is None:
            self.refuse("$ref", f"points to {schema['$ref'][:80]!r}, which is not in this schema")
        return True if target is None else target

    def _exactly_one(self, branches: list[Schema]) -> Core:
        """Tagged branches need not be compared in pairs."""
        tags = [self._tags(branch) for branch in branches]
        for name in tags[0] if tags else ():
            values = [value for own in tags for value in own.get(name, ())]
            if all(name in own for own in tags) and len(set(values)) == len(values):
                return Core(anyOf=branches)
        return Core(
            anyOf=[
                Core(allOf=[branch, none_of(*branches[:index], *branches[index + 1 :])])
                for index, branch in enumerate(branches)
            ]
        )

    def _tags(self, branch: Schema) -> dict[str | None, list[Any]]:
        """The values that it lists for itself, under None, or for each property that it requires."""
        schema = self._followed(branch)
        members = {None: schema}
        if schema.get("type") == "object" and "properties" in schema:
            required = set(schema.get("required", ())) & schema["properties"].keys()
            members |= {name: self._followed(schema["properties"][name]) for name in sorted(required)}
        listed = {
            name: [own["const"]] if "const" in own else own.get("enum") for name, own in members.items()
        }
        return {
            name: list(map(_frozen, values))
            for name, values in listed.items()
            if values and not any(isinstance(value, dict | list) for value in values)
        }

    def _followed(self, schema: Schema) -> dict[str, Any]:
        if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
            schema = self._resolve(schema)
        return self._checked(schema) if isinstance(schema, dict) else {}

    def _negate(self, schema: Schema) -> Core:
        core = self.core(schema)
        return Core(anyOf=[way for keyword in core for way in self._failures(core, keyword)])

    def _failures(self, core: Core, keyword: str) -> list[Schema]:
        """The ways in which a value can fail one keyword."""
        value, opposite = core[keyword], self.opposite
        noun, inverse = keyword[3:], "not" + keyword[0].upper() + keyword[1:]

        def ways(kind: str, *options: dict[str, Any]) -> list[Schema]:
            return [Core(option, type=[kind]) for option in options]

        match keyword:
            case "type":
                others = [name for name in TYPES if name not in value and name != "integer"]
                if "number" in value or "integer" not in value:
                    return [Core(type=others)]
                return [Core(type=others, notMultipleOf=1)]
            case "allOf":
                return [opposite(part) for part in value]
            case "anyOf":
                return [none_of(*value)]
            case "not":
                return list(value)
            case "enum":
                return [Core(notEnum=value)]
            case "pattern" | "multipleOf" | "uniqueItems":
                kind = {"pattern": "string", "multipleOf": "number", "uniqueItems": "array"}[keyword]
                return [] if value is False else ways(kind, {inverse: value})
            case "required":
                return ways("object", *({"properties": {name: False}} for name in value))
            case "properties":
                present = (
                    {"required": [name], "properties": {name: opposite(value[name])}} for name in value
                )
                return ways("object", *present)
            case "patternProperties":
                return ways("object", *({"some": (Core(pattern=p), opposite(value[p]))} for p in value))
            case "additionalProperties":
                patterns = [Core(notPattern=pattern) for pattern in core.get("patternProperties", ())]
                key = Core(notEnum=frozenset(core.get("properties", ())), allOf=patterns)
                return ways("object", {"some": (key, opposite(value))})
            case "propertyNames":
                return ways("object", {"some": (opposite(value), True)})
            case "prefixItems":
                prefixes = ([*[True] * index, opposite(item)] for index, item in enumerate(value))
                return ways("array", *({"prefixItems": each, "minItems": len(each)} for each in prefixes))
            case "items":
                return ways(
                    "array", {"contains": Count(opposite(value), 1, start=len(core.get("prefixItems", ())))}
                )
            case "contains":
                too_few = [value._replace(least=0, most=value.least - 1)] * (value.least > 0)
                too_many = [value._replace(least=value.most + 1, most=NO_LIMIT)] * (value.most < NO_LIMIT)
                return ways("array", *({"contains": count} for count in too_few + too_many))
            case _ if keyword in BOUNDS:
                return ways("number", {BOUNDS[keyword]: value})
            case _ if keyword.startswith("min"):
                return ways(COUNTED[noun], {"max" + noun: value - 1})
            case _:
                return ways(COUNTED[noun], {"min" + noun: value + 1}) if value < NO_LIMIT else []


def _check(keyword: str, value: Any) -> None:
    if keyword in UNENFORCEABLE and value is not True:
        raise UnenforceableError("cannot be enforced")
    valid = isinstance(value, KEYWORD_TYPES.get(keyword, object))
    if valid and keyword == "type":
        valid = all(name in TYPES for name in ([value] if isinstance(value, str) else value))
    elif valid and keyword == "required":
        valid = all(isinstance(name, str) for name in value)
    elif valid and KEYWORD_TYPES.get(keyword) == NUMBER:
        if abs(value) > sys.float_info.max:
            raise UnenforceableError("is too large: a number must be between -1.8e308 and 1.8e308")
        valid = value > 0 or keyword != "multipleOf"
    elif valid and keyword in ("pattern", "patternProperties"):
        for pattern in [value] if isinstance(value, str) else value:
            parse(pattern)
    if not valid:
        raise UnenforceableError(f"cannot be {str(value)[:40]}")
