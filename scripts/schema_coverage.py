"""Sends JSON schemas to a server, and judges each finished reply with the jsonschema library."""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from jsonschema import Draft202012Validator, validators


def judge(url: str, max_tokens: int, schema: dict[str, Any]) -> str:
    body = {
        "model": "default",
        "messages": [{"role": "user", "content": "Write a short example as JSON."}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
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
        return f"{error.code}: {json.load(error)['error']['message']}"
    if choice["finish_reason"] != "stop":
        return "accepted, and cut short by max_tokens"
    validator = validators.validator_for(schema)(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    return (
        "accepted, and valid" if validator.is_valid(json.loads(choice["message"]["content"])) else "INVALID"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path, help='JSONL with a "schema" field')
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--max-tokens", type=int, default=1000)
    options = parser.parse_args()
    schemas = [
        json.loads(line)["schema"] for line in options.schemas.read_bytes().splitlines() if line.strip()
    ]
    with ThreadPoolExecutor(32) as threads:
        verdicts = Counter(threads.map(partial(judge, options.url, options.max_tokens), schemas))
    for verdict, count in verdicts.most_common():
        print(f"{count:5} {verdict}")
    raise SystemExit(verdicts["INVALID"] > 0)


if __name__ == "__main__":
    main()
