"""The many request fields that ask for structured output, as one `GuidedDecodingParams`."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from fastdeploy_lite.errors import RequestError

GUIDED_FIELDS = {f"guided_{kind}": kind for kind in ("json", "json_object", "regex", "choice", "grammar")}
GUIDED_FIELDS["structural_tag"] = "structural_tag"


class ConstraintFields(BaseModel):
    """For the OpenAPI document. `guided_fields` reads these from a request's extra fields."""

    response_format: dict[str, Any] | None = Field(None, examples=[{"type": "json_object"}])
    structured_outputs: dict[str, Any] | None = Field(None, examples=[{"regex": "a+"}])
    structural_tag: dict[str, Any] | str | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_json_object: bool = False
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None


def guided_fields(given: Mapping[str, Any]) -> dict[str, Any] | None:
    """`given` is the request's extra fields."""
    found = [(name, kind, given.get(name)) for name, kind in GUIDED_FIELDS.items()]
    # As llama.cpp spells them.
    found += [
        ("grammar", "grammar", given.get("grammar") or None),
        ("json_schema", "json", given.get("json_schema")),
    ]
    nested = given.get("structured_outputs", {})
    if not isinstance(nested, dict):
        raise RequestError(
            'structured_outputs must be an object, such as {"regex": "a+"}.', "structured_outputs"
        )
    found += [(f"structured_outputs.{kind}", kind, nested.get(kind)) for kind in GUIDED_FIELDS.values()]
    if "response_format" in given:
        found.append(("response_format", *_response_format(given["response_format"])))
    found = [
        (name, kind, value)
        for name, kind, value in found
        if value is not None and (kind != "json_object" or value)
    ]
    if len(found) > 1:
        raise RequestError(f"{found[0][0]} and {found[1][0]} are both set. Send only one.", found[1][0])
    if not found:
        return None
    name, kind, value = found[0]
    described = given[name].get("json_schema", {}) if (name, kind) == ("response_format", "json") else {}
    return {kind: value, "param": name, "description": described.get("description")}


def _response_format(given: Any) -> tuple[str, Any]:
    match given:
        case {"type": "text"}:
            return "json", None
        case {"type": "json_object" | "json_schema", "schema": dict(schema)} if "json_schema" not in given:
            return "json", schema  # llama.cpp's
        case {"type": "json_object"}:
            return "json_object", True
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return "json", schema
        case {"type": "structural_tag"}:
            return "structural_tag", given
    raise RequestError(
        "response_format must be text, json_object, structural_tag, or json_schema with a schema.",
        "response_format",
    )
