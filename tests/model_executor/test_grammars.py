"""Grammars allow nothing that is invalid, have no dead ends, and allow what is valid."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.string_formats import FORMATS
from fastdeploy_lite.request import ConstraintKind
from schema_coverage import validator_of
from tests.support.grammar_walk import Language

DRAFT4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
STRING, INTEGER, NUMBER = ({"type": name} for name in ("string", "integer", "number"))


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def unique(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def assert_sound(schema, count):
    language = Language(ConstraintKind.JSON, schema)
    validator = validator_of(schema)
    texts = list(language.samples(count))
    for text in texts:
        validator.validate(json.loads(text))
    return language, texts


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (True, [None, 1.5e-7, "a", [{"b": [True]}]]),
        (STRING, ["", 'a "b"\n\\ é 🦩']),
        (STRING | {"minLength": 2, "maxLength": 3}, ["\n\n", "éé🦩"]),
        (STRING | {"minLength": 1, "maxLength": 20}, ["x" * 20, 'two\n"lines"']),
        (STRING | {"minLength": 20, "maxLength": 20}, ["x" * 20]),
        (STRING | {"pattern": r"^\d{3}-[^\s\W]+\\\"$"}, ['123-a_b\\"']),
        (STRING | {"pattern": "^https?://"}, ["http://a b"]),
        (STRING | {"pattern": "@", "maxLength": 9}, ["ab@cd"]),
        (STRING | {"pattern": "(^a$)|(^(b+)$)"}, ["a", "bb"]),
        (STRING | {"pattern": "^[a-c]{2,18}[a-d]{0,17}x$"}, ["a" * 35 + "x"]),
        (STRING | {"pattern": "^[a-z]+(-[a-z]+)*$", "minLength": 3, "maxLength": 40}, ["red-wine"]),
        (STRING | {"format": "date-time"}, ["2024-02-29T23:59:00.5+01:00"]),
        (STRING | {"format": "email", "maxLength": 254}, ["a.b@example.co.uk"]),
        (STRING | {"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://example.com/a/b?c=d#e"]),
        (STRING | {"format": "duration"}, ["PT1H30S", "P1Y2D"]),
        (STRING | {"format": "ipv6"}, ["::1", "fe80::1:2"]),
        (STRING | {"format": "made-up", "title": "t", "x-note": {"not": 1}, "default": 3}, ["a"]),
        (INTEGER | {"minimum": 1.5, "exclusiveMaximum": 1000}, [2, 999]),
        (INTEGER | {"multipleOf": 7, "minimum": -20}, [-14, 0, 7000]),
        (INTEGER | {"maximum": 2**63 - 1}, [2**63 - 1, -5]),
        (NUMBER | {"exclusiveMinimum": 0, "maximum": 1}, [0.001, 1, 1.0]),
        (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": -0.25}, [-0.25, -1e15]),
        (NUMBER | DRAFT4 | {"minimum": 5, "exclusiveMinimum": True}, [5.01]),
        (STRING | {"enum": ["a\n", 1, "long"], "maxLength": 2}, ["a\n"]),
        ({"const": {"a": [1, None]}}, []),
        ({"type": ["string", "null"], "maxLength": 1}, [None, "a"]),
        ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3}, [[1, 2], [1, 2, 3]]),
        ({"type": "array", "prefixItems": [INTEGER, STRING], "items": False}, [[], [1, "a"]]),
        ({"type": "array", "items": [INTEGER], "additionalItems": STRING} | DRAFT4, [[1, "a", "b"]]),
        (closed(["b"], a=INTEGER, b=STRING, c=False, d=NUMBER), [{"b": ""}, {"a": 1, "b": "", "d": 2}]),
        (
            closed(a=INTEGER, b=INTEGER, c=INTEGER) | {"minProperties": 1, "maxProperties": 2},
            [{"a": 1, "c": 2}],
        ),
        ({"properties": {"": INTEGER, "1": INTEGER}, "additionalProperties": STRING}, [{"1": 1, "19": "a"}]),
        ({"type": "object", "required": ['a"b']}, [{'a"b': 1, "c": 2}]),
        (closed() | {"patternProperties": {"^a": INTEGER, "^b": STRING}}, [{"ax": 1, "b": ""}]),
        (
            {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": INTEGER},
            [{"b": 1}],
        ),
        (
            closed(a=INTEGER, b=INTEGER) | {"dependentRequired": {"a": ["b"]}},
            [{}, {"b": 1}, {"a": 1, "b": 2}],
        ),
        (
            {
                "allOf": [
                    {"properties": {"a": INTEGER}},
                    {"properties": {"a": {"maximum": 3}}, "required": ["a"]},
                ]
            },
            [{"a": 3}],
        ),
        (closed(a=INTEGER, b=INTEGER) | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}]),
        (
            {"oneOf": [STRING, closed(["kind"], kind={"const": 1}), closed(["kind"], kind={"enum": [2, 3]})]},
            [{"kind": 3}],
        ),
        ({"oneOf": [closed(["a"], a=INTEGER), closed(["b"], b=INTEGER)]}, [{"a": 1}, {"b": 1}]),
        (closed(["v"], v=INTEGER, next={"$ref": "#"}), [{"v": 1, "next": {"v": 2, "next": {"v": 3}}}]),
        (NUMBER | {"minimum": 0}, [3e-7, 1e22, 0, -0.0]),
        (NUMBER | {"multipleOf": 0.01, "exclusiveMinimum": 0}, [19.99, 0.07, 3]),
        (INTEGER | {"multipleOf": 1024, "minimum": 1}, [2**100]),
        (STRING | {"minLength": 20}, ['He said "stop" and left.\x1b']),
        (STRING | {"pattern": "^[a-z0-9]+(-[a-z0-9]+)*$", "maxLength": 25}, ["how-to-bake-bread-at-home"]),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, ["-1.5", ".5"]),
        (STRING | {"pattern": r"^(?=.*\d)(?=.*[A-Z]).{8,12}(?<![.-])$"}, ["abcdefG1"]),
        (STRING | {"pattern": r"(?i)^\D+\bok$"}, ["café OK"]),
        (STRING | {"pattern": r"^[\w.]+@x\.org$", "format": "email"}, ["a.b@x.org"]),
        (STRING | {"format": "uri"}, ["postgres://u:p@[::1]:5432/db?a=b", "mailto:a@b.c", "file:///etc"]),
        (closed(["to"], body=STRING, cc=STRING, to=STRING), [{"to": "", "cc": "", "body": ""}]),
        (unique(STRING | {"maxLength": 1}, minItems=2), [["a", "", "b"]]),
        (unique({"enum": [1, True, "1", None, [1]]}), [[1, True, "1", [1], None]]),
        (unique(closed(a={"type": "boolean"}, b={"const": 0})), [[{}, {"a": True}, {"b": 0, "a": True}]]),
        ({"oneOf": [INTEGER, NUMBER]}, [1.5]),
        (closed(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"b": 1}]),
        ({"oneOf": [{"type": "object"}, closed(a=INTEGER)]}, [{"a": ""}, {"a": 1, "z": 1}]),
        ({"oneOf": [{"type": "array", "items": each} for each in (STRING, INTEGER)]}, [[1], ["a"]]),
        (STRING | {"not": {"enum": ["", "a"]}}, ["ab"]),
        ({"type": "array", "contains": {"const": 1}, "maxContains": 2, "maxItems": 3}, [[0, 1, 1]]),
        (
            closed(["a"], a=INTEGER, b=STRING)
            | {"if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}},
            [{"a": 2}, {"b": "", "a": 1}],
        ),
        ({"$ref": "#n", "$defs": {"a": INTEGER | {"$anchor": "n"}}}, [5]),
        ({"$ref": "#/$defs/a~1b", "maximum": 5, "$defs": {"a/b": INTEGER, "unused": {"not": {}}}}, [5]),
    ],
    ids=lambda value: json.dumps(value)[:60],
)
def test_a_schema_s_grammar_is_sound_and_allows_natural_values(schema, values):
    language, texts = assert_sound(schema, 40)
    assert texts
    for value in values:
        for style in ({}, {"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}):
            assert json.dumps(value, ensure_ascii=False, **style) in language
        assert json.dumps(value) in language


@pytest.mark.parametrize(
    ("pattern", "matches", "does_not"),
    [
        ("(?<name>b+)", "bb", "a"),
        (r"\p{L}+", "Zoë李", "a1"),
        (r"[\p{Lu}-\d]\P{N}", "-é", "É٣"),
        (r"[\w-.]+", "a-.", "/"),
        (r"\u{1F9A9}\cJ[^]", "🦩\n\n", "🦩\n"),
        (r"[\\w-z]\\p", "x\\p", "-\\p"),
    ],
)
def test_ecmascript_s_own_syntax(pattern, matches, does_not):
    language = Language(ConstraintKind.REGEX, pattern)
    assert matches in language and does_not not in language


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_sound(name):
    assert assert_sound(STRING | {"format": name}, 60)[1]


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (closed(a=INTEGER), "{" + " " * 40 + "}"),
        (closed(a=INTEGER), "{\n\n\n}"),
        (closed(a=INTEGER), "{\n" + " " * 40 + "}"),
        (closed(a=INTEGER), '{  "a": 1}'),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, '{"a": 1, "a": "x"}'),
        ({"properties": {"a": INTEGER}, "additionalProperties": STRING}, '{"\\u0061": "x"}'),
        (STRING | {"maxLength": 20}, '"' + "x" * 21 + '"'),
        (STRING | {"maxLength": 20}, '"a\tb"'),
        (STRING | {"format": "date"}, '"2023-02-29"'),
        (STRING, '"\\ud83d"'),
        (closed(["a", "b"], a=INTEGER, b=INTEGER), '{"b": 1, "a": 1}'),
        ({"type": "object"}, '{"a": 1, "a": 2}'),
        (NUMBER, "1e999"),
        (NUMBER | {"exclusiveMaximum": 1}, "0.99999999999999999"),
        (INTEGER, "2.0"),
    ],
)
def test_it_does_not_allow(schema, text):
    assert text not in Language(ConstraintKind.JSON, schema)


@pytest.mark.parametrize(
    ("schema", "says"),
    [
        (STRING | {"pattern": "("}, "'pattern'"),
        (STRING | {"pattern": r"(a)\1"}, "'pattern' has a back-reference"),
        (STRING | {"pattern": "(?<=ab)c"}, "'pattern' looks behind"),
        (STRING | {"pattern": r"\p{Nonsense}"}, "'pattern'"),
        ({"patternProperties": {"(": STRING}}, "'patternProperties'"),
        ({"unevaluatedProperties": False}, "'unevaluatedProperties'"),
        ({"not": {"uniqueItems": True}}, "'uniqueItems'"),
        (unique({"type": "boolean"}, minItems=3), "'uniqueItems'"),
        (NUMBER | {"multipleOf": 0}, "'multipleOf'"),
        (NUMBER | {"minimum": float("inf")}, "'minimum' is too large"),
        (NUMBER | {"exclusiveMaximum": -(10**400)}, "'exclusiveMaximum' is too large"),
        ({"$ref": "https://example.com/schema.json"}, "'$ref'"),
        ({"$ref": "#"}, "'$ref'"),
        ({"not": {"$ref": "#"}}, "'not"),
        ({"type": "strng"}, "'type'"),
        ({"required": "a"}, "'required'"),
        (STRING | {"pattern": "^abc$", "maxLength": 2}, "no value meets it"),
        (STRING | {"pattern": "a^b"}, "no value meets it"),
        (closed(["next"], next={"$ref": "#"}), "no value meets it"),
    ],
)
def test_a_refusal_names_its_cause(schema, says):
    with pytest.raises(UnenforceableError, match=re.escape(says)):
        Language(ConstraintKind.JSON, schema)


@pytest.mark.parametrize(
    ("schema", "start"),
    [
        (unique({"enum": ["red", "rose"]}), '["red", "re'),
        (unique({"enum": ["red", "rose"]}), '["red", "rose",'),
        (unique(STRING | {"pattern": "^a[bc]$"}), '["ab", "a\\u0062'),
        (unique(INTEGER | {"minimum": 1, "maximum": 9}), "[7, 7"),
        (unique(closed(["a", "b"], a=INTEGER, b={"const": 1})), '[{"a": 5, "b": 1}, {"a": 5,'),
        ({"oneOf": [{"enum": ["ab", "c"]}, {"enum": ["ab", "d"]}]}, '"a'),
        (closed(a=INTEGER, b=INTEGER) | {"not": {"required": ["a", "b"]}}, '{"a": 1,'),
        (STRING | {"pattern": "^a+-b$", "maxLength": 4}, '"aaa'),
        (STRING | {"pattern": r"^(?=.*\d)\w{3}$"}, '"abc'),
        (NUMBER | {"minimum": 1, "maximum": 5}, "7"),
        (NUMBER | {"multipleOf": 0.25, "maximum": 1, "minimum": 0}, "0.3"),
    ],
)
def test_a_text_is_stopped_at_the_byte_that_would_doom_it(schema, start):
    language = Language(ConstraintKind.JSON, schema)
    assert not language.after(start) and (len(start) == 1 or language.after(start[:-1]))


@settings(max_examples=60)
@given(st.integers(-3000, 3000), st.integers(0, 3000), st.sampled_from([1, 100]), st.integers(-3100, 6100))
def test_a_range_has_exactly_its_numbers(low, size, scale, probe):
    bounds = {"minimum": low / scale, "maximum": (low + size) / scale}
    language = Language(ConstraintKind.JSON, (INTEGER if scale == 1 else NUMBER) | bounds)
    for value in (low - 1, low, low + size, low + size + 1, probe):
        assert (str(value if scale == 1 else value / scale) in language) == (low <= value <= low + size)


@pytest.mark.parametrize(
    "pattern", [r"(yes|no)\.\n", r" \d{1,3}(,\d{3})*", r"[^a-z\d]{2,30}é?", r"^\W\S.$", "a{20,}"]
)
def test_a_regex_matches_whole(pattern):
    texts = list(Language(ConstraintKind.REGEX, pattern).samples(40))
    assert texts and all(re.fullmatch(pattern, text) for text in texts)


@pytest.mark.parametrize(
    "branch", [lambda kind: {"const": kind}, lambda kind: closed(["kind"], kind={"const": kind})]
)
def test_tagged_branches_are_not_compared_in_pairs(monkeypatch, branch):
    monkeypatch.delattr("fastdeploy_lite.model_executor.guided_decoding.translation.schema_rewriting.none_of")
    language = Language(ConstraintKind.JSON, {"oneOf": [branch(kind) for kind in range(300)]})
    assert len(set(language.samples(9))) > 1


def tag(begin, schema, end):
    return {"begin": begin, "content": {"type": "json_schema", "json_schema": schema}, "end": end}


TRIGGERED = {
    "type": "triggered_tags",
    "triggers": ["<f"],
    "tags": [
        tag("<f1>", closed(["a"], b=NUMBER, a=INTEGER), "</f>"),
        tag("<f2>", INTEGER | {"maximum": 9}, "0"),
    ],
}
AFTER_PROSE = {"type": "sequence", "elements": [{"type": "any_text"}, {"type": "regex", "pattern": r"\d{2}"}]}


@pytest.mark.parametrize(
    ("frame", "text", "valid"),
    [
        (TRIGGERED, 'é <f1>{"a": 1, "b": 3e-4}</f> and <f2>90.', True),
        (TRIGGERED, "no call", True),
        (TRIGGERED, '<f1>{"b": 1}</f>', False),
        (TRIGGERED, "<f2>110", False),
        (TRIGGERED, "<f1>\U0010ffff</f>", False),
        (AFTER_PROSE, "1 and 2 make 345", True),
        (AFTER_PROSE, "12 and 3", False),
    ],
)
def test_a_structural_tag_holds_its_parts_as_they_are_held_alone(frame, text, valid, capfd):
    assert (text in Language(ConstraintKind.STRUCTURAL_TAG, {"format": frame})) == valid
    assert "Warning" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        (ConstraintKind.GRAMMAR, "root ::= Token(300)"),
        (ConstraintKind.GRAMMAR, "root ::= a\na[max_tokens=3] ::= [a-z]*"),
        (ConstraintKind.STRUCTURAL_TAG, {"format": {"type": "token", "token": 5}}),
        (ConstraintKind.STRUCTURAL_TAG, {"format": {"type": "any_text", "max_tokens": 5}}),
    ],
)
def test_rules_about_tokens_are_refused(kind, source):
    with pytest.raises(UnenforceableError, match="binds text"):
        Language(kind, source)


def test_a_grammar_may_quote_those_rules_and_limit_characters():
    language = Language(ConstraintKind.GRAMMAR, 'root ::= "Token(" a ")"\na[max_chars=3] ::= [a-z]*')
    assert "Token(abc)" in language and "Token(abcd)" not in language
