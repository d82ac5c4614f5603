"""Each format's grammar and the front's reader together: what may be written, and the calls that come out."""

import json
import sys

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins

from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.output.tool_calls import ToolCallReader, join_calls
from fastdeploy_lite.reply_formats import BY_CALL_PARSER
from fastdeploy_lite.request import ConstraintKind
from tests.model_executor.test_grammars import closed
from tests.support.calls import FORMAT_NAMES, written
from tests.support.grammar_walk import Language


class Calls(Language):
    def __init__(self, format_name, parallel=True, **schemas):
        self.format = BY_CALL_PARSER[format_name].calls
        functions = [{"name": name, "parameters": schema, "strict": True} for name, schema in schemas.items()]
        source = {"functions": functions, "parallel": parallel, "format": to_builtins(self.format)}
        super().__init__(ConstraintKind.TOOL_CALLS, source)

    def read(self, text):
        """However it is cut into tokens."""
        (turned,) = {self.as_json(text, piece) for piece in (1, 3, 7)}
        reader = ToolCallReader(self.format)
        pieces = [piece for character in turned for piece in reader.feed(character)]
        return [(call.name, json.loads(call.arguments)) for call in join_calls(pieces)]


STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))
TRIP = closed(
    ["city", "days"],
    city={"$ref": "#/$defs/city"},
    days=INTEGER | {"minimum": 1, "maximum": 9},
    note=STRING | {"maxLength": 4},
    code={"anyOf": [STRING | {"pattern": "^[0-9\n]{2}$"}, INTEGER | {"minimum": 0, "maximum": 20}, NULL]},
    stops={"type": "array", "maxItems": 2, "items": closed(["at"], at={"$ref": "#/$defs/city"})},
    paid={"type": "boolean"},
) | {"$defs": {"city": {"enum": ["Oslo", 'L"i\\m\na', "Åre"]}}}
EITHER = {
    "oneOf": [
        closed(["a>b"], **{"a>b": INTEGER}),
        closed(["k", "v"], k={"const": 1}, v=STRING | {"maxLength": 2}),
    ]
}
SCHEMAS = {"trip": TRIP, "either": EITHER, "time": closed()}


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_whatever_a_model_can_write_comes_out_as_valid_calls(format_name):
    language, called = Calls(format_name, **SCHEMAS), set()
    for text in language.samples(40):
        calls = language.read(text)
        assert calls, text
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            called.add(name)
    assert called == SCHEMAS.keys()


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_calls_as_the_template_prints_them_can_be_written_and_only_one_unless_parallel(format_name):
    trip = {"paid": True, "city": 'L"i\\m\na', "days": 3, "stops": [{"at": "Åre"}], "code": None}
    calls = [("trip", trip), ("time", {}), ("either", {"a>b": -4})]
    several, single = Calls(format_name, **SCHEMAS), Calls(format_name, parallel=False, **SCHEMAS)
    text = written(format_name, *calls)
    assert text in several and several.read(text) == calls
    assert text not in single and written(format_name, calls[0]) in single
    for wrong in ({"city": "Oslo"}, trip | {"days": 10}, trip | {"city": "Rome"}, trip | {"other": 1}):
        assert written(format_name, ("trip", wrong)) not in several


def test_llama_s_other_spellings_are_calls_too():
    call = '"name": "time", "parameters": {}}'
    text = f'<|python_tag|>{{"type": "function", {call}\n{{{call}'
    language = Calls("llama3_json", **SCHEMAS)
    assert text in language and language.read(text) == [("time", {})] * 2


def test_a_name_that_the_format_cannot_hold_is_refused():
    with pytest.raises(UnenforceableError, match="rename the tool"):
        Calls("qwen3_xml", **{"a>\nb": closed()})


PIECES = ["\n", " ", '"', "\\", "\t", "\0", "é", "🦩", "<", ">", "1", "null"]
PIECES += ["\n</p", "</parameter", "</function>", "<parameter=b>\n", "x</parameter>\n"]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
values = st.recursive(
    texts | st.integers(-99, 99) | st.none() | st.booleans() | st.floats(-9, 9, allow_subnormal=False),
    lambda inner: st.dictionaries(texts, inner, max_size=2) | st.lists(inner, max_size=2),
    max_leaves=4,
)
FREE = Calls("qwen3_xml", f=closed(a=STRING, b={}))


@given(
    texts.filter(lambda text: "\n</parameter>" not in f"\n{text}"),
    values.filter(lambda v: not isinstance(v, str)),
)
def test_tags_bend_no_value(text, value):
    call = ("f", {"a": text, "b": value})
    assert written("qwen3_xml", call) in FREE and FREE.read(written("qwen3_xml", call)) == [call]


NOTHING = object()


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "12\n", "12"),
        (STRING, '"a"\n', '"a"'),
        (STRING, "\n a\n\n", "\n a\n"),
        (STRING, "\n", ""),
        (STRING, "", ""),
        (STRING | {"minLength": 1}, "\n", NOTHING),
        ({"type": ["string", "integer"]}, "12\n", 12),
        ({"type": ["string", "integer"]}, "12 a\n", "12 a"),
        ({"type": ["string", "null"]}, "None\n", None),
        ({"type": ["string", "null"]}, "Nonesuch\n", "Nonesuch"),
        (TRIP["properties"]["code"], "19\n", 19),
        (TRIP["properties"]["code"], "21\n", "21"),
        (TRIP["properties"]["code"], "210\n", NOTHING),
        ({"type": "boolean"}, "True\n", True),
        ({"const": False}, "True\n", NOTHING),
        ({}, '{"a":\n [1]}\n', {"a": [1]}),
        ({}, '{"a": 1} or so\n', '{"a": 1} or so'),
        (INTEGER, '1, "b": 2\n', NOTHING),
        (INTEGER, '"1"\n', NOTHING),
    ],
)
def test_the_schema_says_what_a_text_in_tags_means(schema, text, value):
    language = Calls("qwen3_xml", f=closed(a=schema, b=INTEGER))
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}</parameter>\n</function>\n</tool_call>"
    assert (call in language) == (value is not NOTHING)
    assert value is NOTHING or repr(language.read(call)) == repr([("f", {"a": value})])


def test_a_string_in_tags_is_passed_on_as_it_comes_at_a_cost_that_does_not_grow():
    def lines_run(earlier):
        begun = "<tool_call>\n<function=f>\n<parameter=b>\n" + "a line\n</p>\n" * earlier
        position, lines = FREE.after(begun, 7), []
        previous = sys.gettrace()
        sys.settrace(trace := lambda *_: lines.append(None) or trace)
        try:
            moved = position.after(b'"a"\n')
        finally:
            sys.settrace(previous)
        assert moved.as_json() == rb"\n\"a\""
        return len(lines)

    assert lines_run(7) == lines_run(700)
