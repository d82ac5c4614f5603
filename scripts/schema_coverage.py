"""Measures how many JSON schemas are accepted and rightly enforced, with the jsonschema library as judge.

With --url, a server writes a reply for each schema. Without it, the grammars are given each schema's `tests`.
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from jsonschema import Draft202012Validator, ValidationError, validators

from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.helper import translate
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position
from fastdeploy_lite.request import Constraint, ConstraintKind


def _multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[ValidationError]:
    """The library divides doubles, and so finds that 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def validator_of(schema: Any) -> Any:
    kind = validators.extend(validators.validator_for(schema), {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
    return kind(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


def judge_reply(url: str, max_tokens: int, row: dict[str, Any]) -> list[str]:
    body = {
        "model": "default",
        "messages": [{"role": "user", "content": "Write a short example as JSON."}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "example", "schema": row["schema"]},
        },
        "schema_in_prompt": False,  # some would not fit
        "max_tokens": max_tokens,
        "seed": 0,
    }
    request = Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with urlopen(request) as response:
            choice = json.load(response)["choices"][0]
    except HTTPError as error:
        return [f"{error.code}: {json.load(error)['error']['message']}"]
    if choice["finish_reason"] != "stop":
        return ["accepted, and cut short by max_tokens"]
    valid = validator_of(row["schema"]).is_valid(json.loads(choice["message"]["content"]))
    return ["accepted, and valid" if valid else "INVALID"]


def judge_instances(row: dict[str, Any]) -> list[str]:
    tables = translate(Constraint.of(ConstraintKind.JSON, row["schema"], "schema"))
    if isinstance(tables, str):
        return [f"schemas refused: {tables}"]
    start, verdicts = Grammar(tables).start(), ["schemas accepted"]
    for test in row["tests"]:
        end = _after(start, json.dumps(test["data"]))
        allowed = end is not None and end.can_end()
        if not test["valid"]:
            verdicts.append("INVALID" if allowed else "invalid instances refused")
        elif allowed:
            verdicts.append("valid instances allowed as they are")
        elif (
            end := _after_tidied(start, test["data"], _declared(row["schema"], test["data"]))
        ) and end.can_end():
            verdicts.append("valid instances allowed in another order, or without undeclared keys")
        else:
            verdicts.append(f"valid instances refused, of {row.get('name')}")
    return verdicts


def _after(position: Position | None, text: str) -> Position | None:
    for character in text:
        position = position and position.after(character.encode())
    return position


def _declared(schema: Any, instance: Any) -> set[tuple[int, str]]:
    """The keys that the library finds under `properties` for each object, which goes by its id."""
    found: set[tuple[int, str]] = set()
    plain = validators.validator_for(schema)

    def note(validator: Any, properties: dict[str, Any], value: Any, whole: Any) -> Any:
        found.update((id(value), key) for key in properties)
        return plain.VALIDATORS["properties"](validator, properties, value, whole)

    validators.extend(plain, {"properties": note})(schema).is_valid(instance)  # type: ignore[no-untyped-call]
    return found


def _after_tidied(position: Position | None, value: Any, declared: set[tuple[int, str]]) -> Position | None:
    """Each key waits until it is allowed. One that never is may be left out unless it is declared."""
    if isinstance(value, list) and value:
        for index, item in enumerate(value):
            position = _after_tidied(_after(position, "," if index else "["), item, declared)
        return _after(position, "]")
    if not isinstance(value, dict):
        return _after(position, json.dumps(value))
    position, waiting, comma = _after(position, "{"), list(value), ""
    while ready := [key for key in waiting if _after(position, f"{comma}{json.dumps(key)}:")]:
        position = _after_tidied(
            _after(position, f"{comma}{json.dumps(ready[0])}:"), value[ready[0]], declared
        )
        waiting.remove(ready[0])
        comma = ","
    return None if any((id(value), key) in declared for key in waiting) else _after(position, "}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "schemas", type=Path, help='JSONL with "schema", and "tests" that have "data" and "valid"'
    )
    parser.add_argument("--url", help="such as http://127.0.0.1:8000")
    parser.add_argument("--max-tokens", type=int, default=1000)
    options = parser.parse_args()
    rows = [json.loads(line) for line in options.schemas.read_bytes().splitlines() if line.strip()]
    if not options.url and not all("tests" in row for row in rows):
        parser.error('without --url, each line needs "tests"')
    judge = partial(judge_reply, options.url, options.max_tokens) if options.url else judge_instances
    with ThreadPoolExecutor(32 if options.url else 1) as threads:
        verdicts = Counter(verdict for each in threads.map(judge, rows) for verdict in each)
    for verdict, count in verdicts.most_common():
        print(f"{count:5} {verdict}")
    raise SystemExit(verdicts["INVALID"] > 0)


if __name__ == "__main__":
    main()
