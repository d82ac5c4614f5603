"""Follows one choice from its arrival to its end, for the metrics and the trace."""

import time
from collections.abc import Iterator
from itertools import pairwise

from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.request import Label, PromptReport, Request, TokenOutput


class ReplyMeter:
    def __init__(self, metrics: Metrics, request: Request) -> None:
        self._metrics = metrics
        self._request = request
        self.arrived = request.arrived
        self._began = {"queue": self.arrived}  # each stage that it has reached
        self._admitted = self._first_token = self.arrived
        self._ended: float | None = None
        self._tokens = 0
        metrics.max_tokens.observe(request.max_tokens)

    def observe(self, output: TokenOutput) -> None:
        metrics = self._metrics
        self._tokens += 1
        metrics.generation_tokens.inc()
        if output.thinking_end:
            metrics.reasoning_ends.labels(output.thinking_end.name.lower()).inc()
        if output.label == Label.THINKING:
            metrics.reasoning_tokens.inc()
            self._began.setdefault("thinking", self._first_token)
        elif output.label != Label.MARKER and "answer" not in self._began:
            self._began["answer"] = time.monotonic() if "thinking" in self._began else self._first_token

    def finish(self, reason: str) -> None:
        self.end(reason)
        metrics, now = self._metrics, time.monotonic()
        metrics.successes.inc()
        metrics.latency.observe(now - self.arrived)
        metrics.inference.observe(now - self._admitted)
        metrics.decode.observe(now - self._first_token)
        metrics.reply_sizes.observe(self._tokens)
        if self._tokens > 1:
            metrics.per_token.observe((now - self._first_token) / (self._tokens - 1))

    def end(self, reason: str) -> None:
        """Only the first reason counts."""
        if self._ended is None:
            self._ended = time.monotonic()
            self._metrics.finishes.labels(reason).inc()

    def stages(self) -> Iterator[tuple[str, float, float]]:
        marks = [*self._began.items(), ("", self._ended or time.monotonic())]
        return ((stage, start, end) for (stage, start), (_, end) in pairwise(marks))

    def start(self, admitted: float, report: PromptReport) -> None:
        """At its first token."""
        metrics = self._metrics
        self._began["prefill"] = self._admitted = admitted
        self._first_token = time.monotonic()
        metrics.queue.observe(admitted - self.arrived)
        metrics.prefill.observe(self._first_token - admitted)
        metrics.first_token.observe(self._first_token - self.arrived)
        metrics.observe_prompt(len(self._request.prompt), report.cached_tokens)
