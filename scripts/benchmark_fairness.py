"""Times a request for 4 tokens behind each kind of large call, and how long that call takes."""

import argparse
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmark_client import Json, Server

HEAD_START_SECONDS = 0.5


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 9000), k=count)


def large_calls(longest: int) -> dict[str, list[Json]]:
    return {
        "n of 128": [{"prompt": tokens(20), "n": 128, "max_tokens": 150}],
        "1,000 prompts": [{"prompt": [tokens(30) for _ in range(1000)], "max_tokens": 1}],
        "a long prompt": [{"prompt": tokens(longest * 3 // 4), "max_tokens": 1}],
        "a prompt that waits for blocks": [
            {"prompt": tokens(longest // 4), "max_tokens": 1000},
            {"prompt": tokens(longest * 4 // 5), "max_tokens": 1},
        ],
    }


def seconds(server: Server, body: Json) -> float:
    started = time.perf_counter()
    with server.open("/v1/completions", {"model": "default", "ignore_eos": True} | body) as response:
        response.read()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="with a cache of about one context")
    server = Server("server", parser.parse_args().url, "{}")
    with server.open("/v1/models") as response:
        longest = json.load(response)["data"][0]["max_model_len"]
    print("| behind | small requests | the slowest, s | the large calls, s |\n|---|---|---|---|")
    for name, bodies in large_calls(longest).items():
        with ThreadPoolExecutor() as threads:
            calls, waits = [], []
            for body in bodies:
                calls.append(threads.submit(seconds, server, body))
                time.sleep(HEAD_START_SECONDS)
            while not all(call.done() for call in calls):
                waits.append(seconds(server, {"prompt": tokens(8), "max_tokens": 4}))
                time.sleep(2 * HEAD_START_SECONDS)
        large = max(call.result() for call in calls)
        print(f"| {name} | {len(waits)} | {max(waits, default=0):.2f} | {large:.1f} |", flush=True)


if __name__ == "__main__":
    main()
