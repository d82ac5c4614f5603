"""Times streamed replies from an OpenAI-compatible server."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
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
    text: str = ""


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
        try:
            with self.open(path, body | options) as response:
                lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
        except HTTPError as error:
            raise SystemExit(f"{self.name} answered {error.code}: {error.read().decode()}") from None
        events = [(arrived, json.loads(line[6:])) for arrived, line in lines]
        usage = events[-1][1].get("usage")
        wanted = body["max_tokens"] * body.get("n", 1)
        if not usage or usage["completion_tokens"] != wanted:
            raise SystemExit(f"{self.name} did not generate {wanted} tokens: {events[-1][1]}")
        texts = [(arrived, text) for arrived, event in events if (text := _text_of(event))]
        arrivals = [arrived for arrived, _ in texts] or [events[0][0]]
        return Stream(started, arrivals, usage["prompt_tokens"], wanted, "".join(text for _, text in texts))

    def peak_memory(self) -> int | None:
        """The sum of each process's own peak, loading included, if the server is on this machine."""
        address = urlsplit(self.url)
        for link in psutil.net_connections("tcp") if address.hostname in ("127.0.0.1", "localhost") else []:
            if link.status == psutil.CONN_LISTEN and link.laddr[1:] == (address.port,) and link.pid:
                pids = [link.pid, *(child.pid for child in psutil.Process(link.pid).children(recursive=True))]
                status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
                return sum(1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", status))
        return None


def _text_of(event: Json) -> str:
    parts = [choice.get("delta", choice) for choice in event.get("choices", [])]
    names = ("text", "content", "reasoning_content", "reasoning")
    return "".join(next(filter(None, map(part.get, names)), "") for part in parts)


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


def overall_rate(streams: list[Stream]) -> float:
    """Of replies that came one after another, their waits for a first token included."""
    seconds = sum(stream.arrivals[-1] - stream.started for stream in streams)
    return sum(stream.completion_tokens for stream in streams) / seconds
