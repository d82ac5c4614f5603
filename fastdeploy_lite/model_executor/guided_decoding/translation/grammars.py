"""Each kind of constraint, as tables. Every schema and regex is a part, wherever it stands."""

import json
import re
from typing import Any

from msgspec import Raw, convert, msgpack

from fastdeploy_lite.model_executor.guided_decoding.readers.frames import HOLE_TEXT, hole_token
from fastdeploy_lite.model_executor.guided_decoding.tables import NO_LIMIT, Part, Shape, Tables, Words
from fastdeploy_lite.model_executor.guided_decoding.translation.refusal import UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.translation.regex_automaton import text_shape
from fastdeploy_lite.model_executor.guided_decoding.translation.schema_tables import add_schema
from fastdeploy_lite.reply_formats import Calls, Tags
from fastdeploy_lite.request import Constraint, ConstraintKind

Format = dict[str, Any]  # a node of an xgrammar structural tag

CALL_SPACE = r"[ \n]{0,3}"  # ERNIE writes three line breaks between calls
FREE_TEXTS = ("any_text", "triggered_tags", "dispatch")
LITERAL_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\])*"|\[(?!\s*max_)(?:\\.|[^\]\\])*\]|#.*')
COUNTS_TOKENS = re.compile(r"\b(Token|ExcludeToken|TokenTagDispatch)\s*\(|\bmax_tokens\s*=|<\[")
TEXT_ONLY = "a grammar binds text, not tokens; write a token as its text, and a limit as max_chars"


def to_tables(constraint: Constraint) -> Tables:
    source, parts, frame = json.loads(constraint.source), _Parts(), None
    match constraint.kind:
        case ConstraintKind.JSON:
            parts.json(source)
        case ConstraintKind.REGEX:
            parts.regex(source)
        case ConstraintKind.CHOICE:
            parts.text(Words(tuple(sorted(set(source)))))
        case ConstraintKind.GRAMMAR:
            frame = _with_holes({"type": "grammar", "grammar": source}, parts)
        case ConstraintKind.STRUCTURAL_TAG:
            frame = _with_holes(_format_of(source), parts)
        case ConstraintKind.TOOL_CALLS:
            frame = _tool_calls(
                source["functions"], source["parallel"], convert(source["format"], Calls), parts
            )
    tag = json.dumps({"type": "structural_tag", "format": frame}, ensure_ascii=False) if frame else ""
    return Tables([Raw(msgpack.encode(shapes)) for shapes in parts.places], parts.parts, tag)


class _Parts:
    """Each method adds a part, and returns the token that stands for it in a frame."""

    def __init__(self) -> None:
        self.places: list[list[Shape]] = []
        self.parts: list[Part] = []

    def json(self, schema: Any, tags: Tags | None = None, **options: bool) -> int:
        self.parts.append(Part(add_schema(self.places, schema, **options), is_json=True, tags=tags))
        return hole_token(len(self.parts) - 1)

    def regex(self, pattern: str) -> int:
        try:
            shape = text_shape(0, NO_LIMIT, (pattern,), whole=True)
        except UnenforceableError as error:
            raise UnenforceableError(f"the regex {error}") from None
        if shape is None:
            raise UnenforceableError("no text meets it")
        return self.text(shape)

    def text(self, shape: Shape) -> int:
        self.parts.append(Part(len(self.places), is_json=False))
        self.places.append([shape])
        return hole_token(len(self.parts) - 1)


def _format_of(tag: dict[str, Any]) -> Any:
    if "structures" not in tag:
        return tag["format"]
    tags = [
        {
            "begin": each["begin"],
            "content": {"type": "json_schema", "json_schema": each["schema"]},
            "end": each["end"],
        }
        for each in tag["structures"]
    ]
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}


def _with_holes(node: Any, parts: _Parts) -> Any:
    if isinstance(node, list):
        return [_with_holes(item, parts) for item in node]
    if not isinstance(node, dict):
        return node
    kind = str(node.get("type"))
    if kind == "regex":
        return _grammar(f"Token({parts.regex(node['pattern'])})")
    if "json_schema" in node:
        if kind != "json_schema" or node.get("style", "json") != "json":
            raise UnenforceableError("only the style 'json' can be enforced")
        return _grammar(f"Token({parts.json(node['json_schema'])})")
    rules = LITERAL_OR_COMMENT.sub("", str(node.get("grammar")))
    if "token" in kind or node.get("max_tokens") is not None or COUNTS_TOKENS.search(rules):
        raise UnenforceableError(TEXT_ONLY)
    converted = {name: _with_holes(value, parts) for name, value in node.items()}
    if kind in FREE_TEXTS:
        converted["excludes"] = [*node.get("excludes", ()), HOLE_TEXT]
    return converted


def _grammar(root: str, rules: str = "") -> Format:
    return {"type": "grammar", "grammar": f"root ::= {root}\n{rules}"}


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _optional(text: str) -> str:
    return f"{_literal(text)}?" if text else ""


def _tool_calls(functions: list[dict[str, Any]], parallel: bool, form: Calls, parts: _Parts) -> Format:
    """output/tool_calls.py reads this."""
    bodies = " | ".join(_name_and_arguments(function, form, parts) for function in functions)
    padding, separator = _optional(form.padding), form.separator.strip()
    call = f"{_literal(form.start)} {padding} ({bodies}) {_literal(form.tail)} {padding} {_literal(form.end)}"
    start = _literal(form.section_start) if form.needs_opener else _optional(form.section_start)
    between = f"{CALL_SPACE} ({_literal(separator)} {CALL_SPACE})?" if separator else CALL_SPACE
    # Without the last space, a model that ends a call with a line break would have to make another.
    calls = f"call ({between} call)* {CALL_SPACE}" if parallel else "call"
    return _grammar(f"{CALL_SPACE} {start} {calls} {_literal(form.section_end)}", f"call ::= {call}")


def _name_and_arguments(function: dict[str, Any], form: Calls, parts: _Parts) -> str:
    name, schema = function["name"], function.get("parameters") or {"properties": {}}
    if not form.quotes_name and ("\n" in name or form.after_name in name):
        raise UnenforceableError(f"this model cannot write the name {_literal(name)}; rename the tool")
    if not (schema.get("properties", True) or schema.keys() & {"additionalProperties", "patternProperties"}):
        schema = schema | {"additionalProperties": False}
    try:
        arguments = parts.json(schema, form.tags, strict=bool(function.get("strict")), is_object=True)
    except UnenforceableError as error:
        raise UnenforceableError(f"in the parameters of {name}, {error}") from None
    heads = " | ".join(_literal(form.head(name, before)) for before in form.before_name)
    return f"({heads}) Token({arguments})"
