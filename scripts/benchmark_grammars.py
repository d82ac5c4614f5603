"""Measures the longest gap in one stream while another call is held to a hard grammar.

Each grammar is new to the server, so its compilation is included.
"""

import argparse
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise
from threading import Event
from urllib.error import HTTPError

from benchmark_client import Json, Server

PATH = "/v1/completions"


def grammars(salt: str) -> dict[str, Json]:
    item = {"properties": {key: {"enum": [0, 1]} for key in ("a", "b", "c", salt)}, "type": "object"}
    branches = [{"type": "object", "properties": {f"{salt}{index}": {}, "a": {}}} for index in range(4000)]
    chain = "".join(f's{index} ::= "{salt}" | [^.] s{index + 1}\n' for index in range(9000))
    tools = [{"begin": f"<{salt}{index}>", "schema": item, "end": "</>"} for index in range(512)]
    return {
        "none": {},
        "words": {"guided_regex": rf"(\w+ ?){{1,8}}\.{salt}"},
        "2,000 words": {"guided_regex": rf"(\w+ ?){{1,2000}}\.{salt}"},
        "most tokens refused": {"guided_regex": rf"( ?[a-z]\d)+{salt}"},
        "50,000 choices": {"guided_choice": [f" {index} {salt}" for index in range(50_000)]},
        "maxLength": {
            "guided_json": {"type": "array", "items": {"maxLength": 3, "type": "string"}, "title": salt}
        },
        "unique objects": {
            "guided_json": {"type": "array", "items": item, "uniqueItems": True, "minItems": 60}
        },
        "4,000 branches": {"guided_json": {"type": "array", "items": {"anyOf": branches}, "minItems": 9}},
        "9,000 rules": {"guided_grammar": f'root ::= s0\n{chain}s9000 ::= "."'},
        "ambiguous EBNF": {"guided_grammar": f'root ::= w "{salt}"\nw ::= w w w | [a-zA-Z ,.]'},
        "512 tags": {"structural_tag": {"structures": tools, "triggers": ["<"]}},
    }


def longest_gap(server: Server, over: Event) -> float:
    body = {"model": "default", "prompt": "One day", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    gaps = [0.0]
    for seed in count():
        with server.open(PATH, body | {"seed": seed}) as response:
            arrivals = (time.perf_counter() for line in response if line.startswith(b"data"))
            for before, after in pairwise(arrivals):
                gaps.append(after - before)
                if over.is_set():
                    return max(gaps)
    raise AssertionError


def call(server: Server, body: Json) -> str:
    started = time.perf_counter()
    try:
        with server.open(PATH, body) as response:
            outcome = f"{json.load(response)['usage']['completion_tokens']} tokens"
    except HTTPError as error:
        outcome = json.load(error)["error"]["message"][:40]
    return f"{outcome} in {time.perf_counter() - started:.1f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--choices", type=int, nargs="+", default=[1, 8, 64, 128])
    parser.add_argument("--tokens", type=int, default=60)
    options = parser.parse_args()
    server = Server("server", options.url, "{}")
    print("| grammar | n | longest gap, ms | the call |\n|---|---|---|---|")
    for n in options.choices:
        for name, fields in grammars(secrets.token_hex(2)).items():
            body = {"model": "default", "prompt": "Once upon a time", "max_tokens": options.tokens, "seed": 0}
            over = Event()
            with ThreadPoolExecutor() as threads:
                gap = threads.submit(longest_gap, server, over)
                time.sleep(0.2)
                try:
                    outcome = call(server, body | {"n": n} | fields)
                finally:
                    over.set()
            print(f"| {name} | {n} | {1000 * gap.result():.0f} | {outcome} |", flush=True)


if __name__ == "__main__":
    main()
