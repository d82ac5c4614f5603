"""Sends seeded, mixed and partly unruly traffic to a server on this machine, and checks that nothing breaks.

    soak.py http://127.0.0.1:8000 --requests 10000

Each kind of request is first sent alone. Under load its reply must be the same, which holds on a CPU. Start
the server with a small --num-gpu-blocks-override, so that requests are preempted.
"""

import argparse
import asyncio
import json
import random
import sys
import time
from collections import Counter
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
PATIENCE_SECONDS = 120
MANNERS = {"whole": 35, "streamed": 30, "slow reader": 8, "disconnect": 17, "bad input": 10}
GAUGES = ("gpu_cache_usage_perc", "kv_leases", "num_requests_running", "num_requests_waiting")
WORDS = "the keeper counted ships that passed a light and wrote each name in his old book"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 8}, "ships": {"enum": [1, 22]}},
    "required": ["name", "ships"],
}
TOOL = {"type": "function", "function": {"name": "log", "parameters": SCHEMA}}
FEATURES: list[Json] = [
    {"reasoning_max_tokens": 0},
    {"reasoning_max_tokens": 3},
    {"reasoning_max_tokens": 8, "reasoning_wrap_up": "\nSo:"},
    {"reasoning_min_tokens": 4},
    {"response_max_tokens": 5},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "log", "schema": SCHEMA}}},
    {"response_format": {"type": "json_object"}},
    {"tools": [TOOL], "tool_choice": "required"},
    # Grammars that refuse many tokens, or are dear to follow.
    {"guided_regex": r"(\w+ ?){1,80}\."},
    {
        "guided_json": {
            "type": "array",
            "items": {"pattern": r"^( ?[a-z]\d)+$", "type": "string"},
            "uniqueItems": True,
        }
    },
    {"guided_grammar": 'root ::= root root | [a-z ] | "."'},
    {"n": 2},
    {"stop": [" the", "."]},
    {"temperature": 0},
    {"top_k": 20, "repetition_penalty": 1.2},
    {"logprobs": True, "top_logprobs": 2},
]
FAULTS: list[Json] = [
    {"messages": []},
    {"reasoning_max_tokens": -3},
    {"logit_bias": {"99999999": 1}},
    {"guided_regex": "("},
    {"messages": [{"role": "user", "content": "long " * 100_000}]},
]


class SoakError(Exception):
    pass


def make_request(rng: random.Random) -> Json:
    words = WORDS.split() * rng.randrange(3) + rng.choices(WORDS.split(), k=rng.randrange(1, 20))
    body = {"messages": [{"role": "user", "content": " ".join(words)}], "max_tokens": rng.randrange(1, 28)}
    features = {name: value for feature in rng.sample(FEATURES, 3) for name, value in feature.items()}
    shapes = [name for name in features if name.startswith(("guided_", "response_format"))]
    for name in shapes if "tools" in features else shapes[1:]:
        del features[name]
    return body | features | {"seed": rng.randrange(2**31)}


def gist(chunks: list[Json]) -> dict[tuple[int, str], str]:
    """What a whole reply and its stream have in common, by choice and field."""
    found: dict[tuple[int, str], str] = {}
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        message = choice.get("delta") or choice.get("message") or {}
        parts = {name: message.get(name) for name in ("content", "reasoning_content")}
        parts["arguments"] = "".join(
            call["function"].get("arguments", "") for call in message.get("tool_calls") or ()
        )
        # They are fp32. The router's JSON parser may move the last bit of their fp64.
        parts["scores"] = "".join(
            f"{np.float32(each['logprob'])} " for each in (choice.get("logprobs") or {}).get("content") or ()
        )
        for name, text in (parts | {"finish": choice.get("finish_reason")}).items():
            if text:
                found[choice["index"], name] = found.get((choice["index"], name), "") + text
    return found


async def ask(client: httpx.AsyncClient, body: Json, manner: str, rng: random.Random) -> list[Json]:
    """Returns the reply's chunks, or the reply as the one chunk."""
    streamed = manner in ("streamed", "slow reader") or (manner == "disconnect" and rng.random() < 0.5)
    async with client.stream("POST", CHAT, json=body | {"stream": streamed}) as response:
        if response.status_code != 200:
            return [{"error": (await response.aread()).decode(), "status": response.status_code}]
        if not streamed:
            return [json.loads(await response.aread())]
        chunks = []
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                chunks.append(json.loads(line[6:]))
                await asyncio.sleep(0.03 if manner == "slow reader" else 0)
        return chunks


async def visit(client: httpx.AsyncClient, body: Json, alone: list[Json], rng: random.Random) -> str:
    """Returns what became of the request."""
    (manner,) = rng.choices(list(MANNERS), list(MANNERS.values()))
    sent = body | rng.choice(FAULTS) if manner == "bad input" else body
    seconds = rng.uniform(0, 0.4) if manner == "disconnect" else PATIENCE_SECONDS
    try:
        chunks = await asyncio.wait_for(ask(client, sent, manner, rng), seconds)
    except asyncio.TimeoutError:
        if manner == "disconnect":
            return "left early"
        raise SoakError(f"No reply in {PATIENCE_SECONDS} s to {body}") from None
    error = chunks[-1].get("error")
    if manner == "bad input" and chunks[-1].get("status") == 400:
        return "refused"
    if error and "not enough blocks" in str(error):
        return "preempted on a decode node"
    if error or manner == "bad input" or gist(chunks) != gist(alone):
        raise SoakError(f"{manner}: {str(sent)[:1000]}\ngave {error or gist(chunks)}\nand not {gist(alone)}")
    return "same as alone"


async def await_idle(client: httpx.AsyncClient, node: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        families = text_string_to_metric_families(
            (await client.get(f"{node}/metrics")).raise_for_status().text
        )
        values = {sample.name: sample.value for family in families for sample in family.samples}
        if not (held := {name: value for name in GAUGES if (value := values[f"fastdeploy:{name}"])}):
            print(f"{node} is idle, after {values['fastdeploy:num_preemptions_total']:,.0f} preemptions")
            return
        if time.monotonic() > deadline:
            raise SoakError(f"{node} still has {held}")
        await asyncio.sleep(0.1)


async def soak(options: argparse.Namespace) -> None:
    rng, outcomes = random.Random(options.seed), Counter[str]()
    async with httpx.AsyncClient(base_url=options.url, timeout=None, trust_env=False) as client:
        kinds = []
        for body in [make_request(rng) for _ in range(options.kinds)]:
            alone = await asyncio.wait_for(ask(client, body, "whole", rng), PATIENCE_SECONDS)
            if "error" in alone[0]:
                raise SoakError(f"{body}\ngave {alone[0]['error']}")
            kinds.append((body, alone))
        plan = iter([(*rng.choice(kinds), random.Random(rng.random())) for _ in range(options.requests)])

        async def keep_asking() -> None:
            for each in plan:
                outcome = await visit(client, *each)
                outcomes[outcome] += 1

        await asyncio.gather(*(keep_asking() for _ in range(options.concurrency)))
        print(", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common()))
        for node in options.nodes or [options.url]:
            await await_idle(client, node)


def loopback(url: str) -> str:
    if not ip_address(urlsplit(url).hostname or "").is_loopback:
        raise ValueError(url)
    return url.rstrip("/")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("url", type=loopback, help="with a loopback address")
    parser.add_argument("--nodes", type=loopback, nargs="+", help="those behind a router, for their metrics")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kinds", type=int, default=200, help="different requests")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    try:
        asyncio.run(soak(parser.parse_args()))
    except (SoakError, httpx.HTTPError) as error:
        sys.exit(f"The soak failed. {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
