"""Measures OpenAI-compatible servers over HTTP, in turn, on the same prompts.

    benchmark.py --prompts questions.jsonl ours=http://127.0.0.1:8000 peer=http://127.0.0.1:8080

Each server is compared with the last one. docs/performance.md explains the rows.
"""

import argparse
import json
import os
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil

Json = dict[str, Any]


@dataclass(frozen=True)
class Stream:
    started: float
    arrivals: list[float]  # of each chunk that has text
    prompt_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class Server:
    name: str
    url: str
    extra: str  # JSON fields to add to each request

    def open(self, path: str, body: Json | None = None) -> Any:
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {os.getenv('OPENAI_API_KEY')}",
        }
        return urlopen(Request(self.url + path, json.dumps(body).encode() if body else None, headers))

    def run(self, bodies: list[Json]) -> list[Stream]:
        with self.open("/v1/models") as response:
            model = json.load(response)["data"][0]["id"]
        with ThreadPoolExecutor(len(bodies)) as threads:
            return list(
                threads.map(
                    self._stream, [{"model": model, **body, **json.loads(self.extra)} for body in bodies]
                )
            )

    def _stream(self, body: Json) -> Stream:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        options = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        time.sleep(body.pop("wait", 0))
        started = time.perf_counter()
        # Parsed afterwards, because this client shares its cores with the server.
        with self.open(path, body | options) as response:
            lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        events = [(arrived, json.loads(line[6:])) for arrived, line in lines]
        usage = events[-1][1].get("usage")
        if not usage or usage["completion_tokens"] != body["max_tokens"]:
            raise SystemExit(f"{self.name} did not generate {body['max_tokens']} tokens: {events[-1][1]}")
        arrivals = [arrived for arrived, event in events if _has_text(event)] or [events[0][0]]
        return Stream(started, arrivals, usage["prompt_tokens"], usage["completion_tokens"])

    def peak_memory(self) -> int | None:
        """The sum of each process's own peak, loading included, if the server is on this machine."""
        address = urlsplit(self.url)
        for link in psutil.net_connections("tcp") if address.hostname in ("127.0.0.1", "localhost") else []:
            if link.status == psutil.CONN_LISTEN and link.laddr[1:] == (address.port,) and link.pid:
                pids = [link.pid, *(child.pid for child in psutil.Process(link.pid).children(recursive=True))]
                status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
                return sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))
        return None


def _has_text(event: Json) -> bool:
    parts = [choice.get("delta", choice) for choice in event.get("choices", [])]
    return any(
        part.get(name) for part in parts for name in ("text", "content", "reasoning_content", "reasoning")
    )


def decode_rate(streams: list[Stream]) -> float:
    """Tokens a second while every stream is decoding. A token that shows no text shares a chunk."""
    start, end = max(stream.arrivals[0] for stream in streams), min(stream.arrivals[-1] for stream in streams)
    if end <= start:
        raise SystemExit("The streams never all ran at once. Give the server more slots, or raise --tokens.")
    tokens = sum(
        sum(start < arrived <= end for arrived in stream.arrivals)
        * stream.completion_tokens
        / len(stream.arrivals)
        for stream in streams
    )
    return tokens / (end - start)


def prefill_rate(streams: list[Stream]) -> float:
    (stream,) = streams
    return stream.prompt_tokens / (stream.arrivals[0] - stream.started)


class Workloads:
    """Each returns the requests of a warm-up, the requests to time, and how to rate them."""

    def __init__(self, questions: list[str], options: argparse.Namespace) -> None:
        self._questions = questions
        self._options = options
        self._random = random.Random(options.seed)

    def _label(self) -> str:
        return f"{self._random.randrange(10**6)}."  # so that no two prompts share a prefix

    def _chat(self, question: str) -> Json:
        system = {"role": "system", "content": f"{self._label()} Solve the problem step by step."}
        return {
            "messages": [system, {"role": "user", "content": question}],
            "max_tokens": self._options.tokens,
            "reasoning_max_tokens": -1,  # forced text is easy to draft
        }

    def _text(self, words: int) -> str:
        parts = [self._label()]
        while sum(len(part.split()) for part in parts) < words:
            parts.append(self._random.choice(self._questions))
        return "\n".join(parts)

    def plan(self, row: str) -> tuple[list[Json], list[Json], Callable[[list[Stream]], float]]:
        if row in ("one-stream", "many-streams"):
            count = 1 if row == "one-stream" else self._options.streams
            return (
                [],
                [self._chat(text) for text in self._random.choices(self._questions, k=count)],
                decode_rate,
            )
        if row == "interrupted":
            streams = [self._chat(text) for text in self._random.choices(self._questions, k=4)]
            prompts = [
                {"prompt": self._text(self._options.prefill_words), "max_tokens": 1, "wait": 1 + 2 * i}
                for i in range(3)
            ]
            return [], streams + prompts, lambda streams: decode_rate(streams[:4])
        if row == "long-context":
            return [], [self._chat(self._text(self._options.context_words))], decode_rate
        first = {"prompt": self._text(self._options.prefill_words), "max_tokens": 1}
        if row == "prefill":
            return [], [first], prefill_rate
        return [first], [first | {"prompt": f"{first['prompt']}\n{self._text(2)}"}], prefill_rate


ROWS = ["one-stream", "many-streams", "prefill", "long-context", "prefix-hit", "interrupted"]


def spread(values: Iterable[float], digits: int) -> str:
    ordered = sorted(values)
    if not ordered:
        return ""
    return f"{statistics.median(ordered):,.{digits}f} ({ordered[0]:,.{digits}f}-{ordered[-1]:,.{digits}f})"


def measure(row: str, servers: list[Server], workloads: Workloads, repeats: int) -> None:
    runs: dict[Server, list[list[Stream]]] = {server: [] for server in servers}
    for _ in range(repeats):
        warm_up, timed, rate = workloads.plan(row)
        for server in servers:
            if warm_up:
                server.run(warm_up)
            runs[server].append(server.run(timed))
    baseline = statistics.median(map(rate, runs[servers[-1]]))
    for server, results in runs.items():
        gaps = [[b - a for stream in streams for a, b in pairwise(stream.arrivals)] for streams in results]
        cells = [
            row,
            server.name,
            f"{statistics.mean(stream.prompt_tokens for streams in results for stream in streams):,.0f}",
            spread(map(rate, results), 1),
            f"{statistics.median(map(rate, results)) / baseline:.2f}x",
            spread((statistics.median(s.arrivals[0] - s.started for s in streams) for streams in results), 2),
            spread((1000 * statistics.median(each) for each in gaps if each), 1),
            spread((1000 * sorted(each)[len(each) * 99 // 100] for each in gaps if each), 1),
        ]
        print("|", " | ".join(cells), "|", flush=True)


def read_questions(path: Path) -> list[str]:
    questions = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            if line.strip():
                record = json.loads(line)
                questions.append(record.get("question") or record["prompt"])
        except (ValueError, KeyError, AttributeError):
            raise SystemExit(
                f'{path}, line {number}: not a JSON object with a "question" or "prompt".'
            ) from None
    if not questions:
        raise SystemExit(f"{path} has no prompts.")
    return questions


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument(
        "--prompts", type=Path, required=True, help='JSONL with a "question" or "prompt" field'
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS[:3])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=96, help="generated by each stream")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prefill-words", type=int, default=1100)
    parser.add_argument("--context-words", type=int, default=3000)
    parser.add_argument(
        "--seed", type=int, help="of the prompts; a repeated seed finds them in the prefix cache"
    )
    parser.add_argument(
        "--extra", action="append", default=[], metavar="NAME=JSON", help="more request fields"
    )
    options = parser.parse_args()
    extras = dict(each.split("=", 1) for each in options.extra)

    servers = [
        Server(name, url.removesuffix("/").removesuffix("/v1"), extras.get(name, "{}"))
        for name, _, url in (each.partition("=") for each in options.servers)
    ]
    workloads = Workloads(read_questions(options.prompts), options)
    for server in servers:
        server.run([{"prompt": "Once upon a time", "max_tokens": 4}])
    print("| row | server | prompt tokens | tokens/s | ratio | first token, s | gap, ms | p99 gap |")
    print("|---" * 8 + "|")
    for row in options.rows:
        measure(row, servers, workloads, options.repeats)
    for server in servers:
        if peak := server.peak_memory():
            print(f"\nPeak memory of {server.name}: {peak / 1e9:.2f} GB", end="")
    print()


if __name__ == "__main__":
    main()
