"""A text is allowed exactly when the jsonschema library, or Python's own regexes, find it valid."""

import json
import random
import re
from datetime import date
from decimal import Decimal
from enum import Enum
from itertools import permutations, product
from typing import Annotated, Literal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.request import ConstraintKind
from schema_coverage import validator_of
from tests.support.grammar_walk import Language


def spelled(value, rng):
    """One of the ways in which JSON can write the value."""
    space = rng.choice(["", " ", "\n  ", "\r\n\t"])
    if isinstance(value, dict):
        members = (
            f"{spelled(key, rng)}{rng.choice([':', ': ', ' : '])}{spelled(value[key], rng)}" for key in value
        )
        return "{" + space + f",{space}".join(members) + space * bool(value) + "}"
    if isinstance(value, list):
        return (
            "[" + space + f",{space}".join(spelled(item, rng) for item in value) + space * bool(value) + "]"
        )
    if isinstance(value, str):
        return '"' + "".join(rng.choice(_forms(character)) for character in value) + '"'
    if isinstance(value, float):
        power = rng.randint(-3, 3) + rng.choice([0, Decimal(repr(value)).adjusted()])
        shifted = (
            f"{Decimal(repr(value)).scaleb(-power):f}{rng.choice('eE')}{power:{rng.choice(['', '+', '03'])}}"
        )
        return rng.choice([repr(value), shifted]) if len(shifted) < 30 else repr(value)
    return json.dumps(value)


def _forms(character):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    escaped = ["".join(rf"\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
    return [json.dumps(character, ensure_ascii=False)[1:-1]] * 3 + escaped + [r"\/"] * (character == "/")


class Size(str, Enum):
    SMALL = "small"
    LARGE = "lärge"


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Cat(Closed):
    kind: Literal["cat"]
    lives: int = Field(9, ge=1, le=9)


class Dog(Closed):
    kind: Literal["dog"]
    size: Size | None = None


class Order(Closed):
    note: str = Field("abc", min_length=3, max_length=20)
    rate: float = Field(gt=0, le=1)
    weight: float = Field(0, ge=-1e6)
    slug: Annotated[str, Field(pattern="^[a-z]+(-[a-z]+)*$", max_length=8)] = "a"
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    sizes: set[Size] = set()
    cats: frozenset[Cat] = frozenset()
    pair: tuple[int, bool] = (0, False)
    stock: dict[str, int] = {}
    price: Decimal = Decimal(0)
    due: date | None = None
    id: UUID | None = None


floats = st.floats(allow_nan=False, allow_infinity=False)
sizes = st.sampled_from(["small", "lärge", "large"])
cats = st.fixed_dictionaries({"kind": st.just("cat")}, optional={"lives": st.integers(1, 10)})
dogs = st.fixed_dictionaries({"kind": st.just("dog")}, optional={"size": sizes | st.none()})
optional_fields = {
    "note": st.text(min_size=2, max_size=21),
    "weight": floats,
    "slug": st.text("ab-", min_size=1, max_size=9),
    "sizes": st.lists(sizes, max_size=2),
    "cats": st.lists(cats, max_size=3),
    "pair": st.tuples(st.integers(), st.booleans() | st.none()).map(list),
    "stock": st.dictionaries(st.text(max_size=3), st.integers(), max_size=3),
    "price": floats | st.text("+.01", max_size=4),
    "due": st.dates().map(str) | st.just("2023-02-29"),
    "id": st.uuids().map(str),
}
some_fields = st.lists(st.sampled_from(list(optional_fields)), max_size=3).flatmap(
    lambda names: st.fixed_dictionaries({name: optional_fields[name] for name in names})
)


@pytest.fixture(scope="module")
def orders():
    return Language(ConstraintKind.JSON, Order.model_json_schema()), validator_of(Order.model_json_schema())


@settings(max_examples=500)
@given(st.floats(0, 1.01), cats | dogs, some_fields, st.integers(0, 999))
def test_a_pydantic_model_allows_just_its_valid_values_in_any_spelling(orders, rate, pet, fields, seed):
    rng, members = random.Random(seed), [("rate", rate), ("pet", pet)]
    for member in fields.items():
        members.insert(rng.randint(0, len(members)), member)
    text = spelled(dict(members), rng)
    assert (text in orders[0]) == orders[1].is_valid(json.loads(text))


def test_whatever_a_pydantic_model_allows_is_valid(orders):
    texts = list(orders[0].samples(40))
    assert len(texts) > 20 and all(orders[1].is_valid(json.loads(text)) for text in texts)


KEYS = ["a", "ab", "1"]
SCALARS = [None, True, False, 0, 1, 2, 3, -1, 0.5, 1.5, "", "a", "1", "ab", "a1a"]
PATTERNS = ["^[a1]+$", "1", r"^\S", "^(ab|1)*$", "^(?!a)"]


def any_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind == 2:
        return [any_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: any_value(rng, depth - 1) for key in rng.sample([*KEYS, "z"], rng.randrange(3))}
    return rng.choice(SCALARS)


def any_schema(rng, depth=3):
    """It never hides a key by not declaring it, nor takes an object for granted."""

    def inner():
        return any_schema(rng, depth - 1) if depth and rng.random() < 0.85 else rng.random() < 0.7

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    counts = [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties", "imum")]
    makers = {
        **dict.fromkeys(
            [*counts, "exclusiveMinimum", "minContains", "maxContains"], lambda: rng.randrange(3)
        ),
        **dict.fromkeys(["items", "contains", "additionalProperties", "propertyNames", "not"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], several),
        "type": lambda: rng.sample(["null", "boolean", "integer", "number", "string", "array", "object"], 2),
        "enum": lambda: [any_value(rng, 1) for _ in range(4)],
        "multipleOf": lambda: rng.choice([0.5, 2]),
        "pattern": lambda: rng.choice(PATTERNS),
        "uniqueItems": lambda: True,
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "properties": lambda: {key: inner() for key in rng.sample(KEYS, 2)},
        "patternProperties": lambda: {pattern: inner() for pattern in rng.sample(PATTERNS, 2)},
        "dependentRequired": lambda: {rng.choice(KEYS): [rng.choice(KEYS)]},
        "if": inner,
    }
    names = rng.choices(
        [*makers, *["type", "oneOf", "not", "properties", "uniqueItems"] * 2], k=rng.randint(1, 3)
    )
    schema = {name: makers[name]() for name in names}
    schema |= {"then": inner(), "else": inner()} if "if" in schema else {}
    return {"additionalProperties": True} | schema if "properties" in schema else schema


def in_every_order(value):
    if isinstance(value, list):
        return [list(items) for items in product(*map(in_every_order, value))]
    if isinstance(value, dict):
        members = product(*map(in_every_order, value.values()))
        return [dict(order) for each in members for order in permutations(zip(value, each, strict=True))]
    return [value]


def check_schema(seed):
    """Returns whether it was accepted."""
    rng = random.Random(seed)
    schema, values = {"allOf": [any_schema(rng)]}, [*SCALARS, *(any_value(rng) for _ in range(40))]
    validator = validator_of(schema)
    try:
        language = Language(ConstraintKind.JSON, schema)
    except UnenforceableError as error:
        assert "keyword" in str(error) or not any(map(validator.is_valid, values)), (seed, schema)
        return False
    for value in values:
        allowed = any(json.dumps(each) in language for each in in_every_order(value))
        assert allowed == validator.is_valid(value), (seed, schema, value)
    for text in language.samples(4, longest=200):
        assert validator.is_valid(json.loads(text)), (seed, schema, text)
    return True


def test_any_schema_allows_just_its_valid_values():
    assert sum(map(check_schema, range(500))) > 400


atoms = st.sampled_from(["a", "b", ".", "[ab]", "[^a]", r"\w", " ", "^", r"\Z", r"\b", "(?<!a)", ""])
patterns = st.recursive(
    atoms,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "(?:{}){{1,2}}{}", "(?={}){}", "{}(?!{})"]
        ),
        inner,
        inner,
    ),
    max_leaves=8,
)
SHORT_TEXTS = ["".join(letters) for size in range(5) for letters in product("ab ", repeat=size)]


@settings(max_examples=300)
@given(patterns)
def test_any_regex_allows_just_its_matches(pattern):
    matches = [text for text in SHORT_TEXTS if re.fullmatch(pattern, text)]
    try:
        language = Language(ConstraintKind.REGEX, pattern)
    except UnenforceableError:
        assert not matches
        return
    assert [text for text in SHORT_TEXTS if text in language] == matches
    assert all(re.fullmatch(pattern, text, re.ASCII) for text in language.samples(3, longest=30))
