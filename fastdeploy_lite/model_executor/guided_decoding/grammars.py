"""Each kind of constraint, as the one thing that xgrammar compiles."""

import json
from typing import Any

from fastdeploy_lite.model_executor.guided_decoding import ebnf, regex
from fastdeploy_lite.model_executor.guided_decoding.ebnf import Rules, UnenforceableError
from fastdeploy_lite.model_executor.guided_decoding.json_schema import (
    LEADING_SPACE,
    json_literal,
    schema_to_ebnf,
)
from fastdeploy_lite.request import CALL_END, CALL_START, Constraint, ConstraintKind

Format = dict[str, Any]  # a node of an xgrammar structural tag

CALL_SPACE = r"[ \n]{0,3}"  # ERNIE writes three line breaks between calls


def to_format(constraint: Constraint) -> Format:
    source = json.loads(constraint.source)
    match constraint.kind:
        case ConstraintKind.JSON:
            return _json(source, LEADING_SPACE)
        case ConstraintKind.REGEX:
            return _regex(source)
        case ConstraintKind.CHOICE:
            return _grammar(Rules(), ebnf.either(map(ebnf.literal, source)))
        case ConstraintKind.GRAMMAR:
            return {"type": "grammar", "grammar": source}
        case ConstraintKind.STRUCTURAL_TAG:
            return _structural_tag(source)
        case ConstraintKind.TOOL_CALLS:
            return _tool_calls(source["functions"], source["parallel"])


def _grammar(rules: Rules, root: ebnf.Expression) -> Format:
    if root is None:
        raise UnenforceableError("no text meets it")
    return {"type": "grammar", "grammar": rules.text(root)}


def _json(schema: Any, before: str = "") -> Format:
    rules = Rules()
    return _grammar(rules, ebnf.sequence(before, schema_to_ebnf(schema, rules)))


def _regex(pattern: str) -> Format:
    rules = Rules()
    try:
        return _grammar(rules, regex.to_ebnf(regex.parse(pattern), rules))
    except UnenforceableError as error:
        raise UnenforceableError(f"the regex {error}") from None


def _structural_tag(tag: dict[str, Any]) -> Format:
    if "structures" in tag:
        tags = [
            {
                "begin": each["begin"],
                "content": {"type": "json_schema", "json_schema": each["schema"]},
                "end": each["end"],
            }
            for each in tag["structures"]
        ]
        tag = {"format": {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}}
    converted: Format = _with_our_grammars(tag["format"])
    return converted


def _with_our_grammars(node: Any) -> Any:
    if isinstance(node, list):
        return [_with_our_grammars(item) for item in node]
    if not isinstance(node, dict):
        return node
    if node.get("type") == "regex":
        return _regex(node["pattern"])
    if "json_schema" in node:
        if node.get("type") != "json_schema" or node.get("style", "json") != "json":
            raise UnenforceableError("only the style 'json' can be enforced")
        return _json(node["json_schema"])
    return {name: _with_our_grammars(value) for name, value in node.items()}


def _tool_calls(functions: list[dict[str, Any]], parallel: bool) -> Format:
    """Written as SmolLM3, Qwen and ERNIE all write them. output/tool_calls.py reads this."""
    rules, calls = Rules(), []
    for function in functions:
        schema = function.get("parameters") or {"properties": {}}
        if not schema.get("properties", True) and not schema.keys() & {
            "additionalProperties",
            "patternProperties",
        }:
            schema = schema | {"additionalProperties": False}
        try:
            arguments = schema_to_ebnf(
                schema, rules, strict=bool(function.get("strict")), only={"type": "object"}
            )
        except UnenforceableError as error:
            raise UnenforceableError(f"in the parameters of {function['name']}, {error}") from None
        calls.append(
            ebnf.sequence(json_literal(function["name"]), ebnf.literal(', "arguments": '), arguments)
        )
    opening, closing = ebnf.literal('{"name": '), ebnf.literal(CALL_END)
    call = rules.share(
        ebnf.sequence(
            CALL_SPACE,
            ebnf.literal(CALL_START),
            r'"\n"?',
            opening,
            ebnf.either(calls),
            r'"}" "\n"?',
            closing,
        )
    )
    # Without the last space, a model that ends a call with a line break would have to make another.
    return _grammar(rules, ebnf.sequence(ebnf.repeat(call, 1, None), CALL_SPACE) if parallel else call)
