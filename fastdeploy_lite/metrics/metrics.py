"""Prometheus metrics, under FastDeploy's names where it has one."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from fastdeploy_lite.request import EngineStats, Label, ThinkingEnd, TokenOutput

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
TOKENS = tuple(4**power for power in range(1, 10))


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._stats = EngineStats(draft_ready=False)  # until the engine's first report

        def gauge(name: str, meaning: str, stat: str) -> None:
            metric = Gauge(f"fastdeploy:{name}", meaning, registry=registry)
            metric.set_function(lambda: getattr(self._stats, stat))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"fastdeploy:{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"fastdeploy:{name}", meaning, buckets=buckets, registry=registry)

        gauge("num_requests_running", "Replies being generated", "running")
        gauge("num_requests_waiting", "Replies waiting for a slot or for cache blocks", "waiting")
        gauge("gpu_cache_usage_perc", "Share of cache blocks held by requests, from 0 to 1", "cache_usage")
        gauge("kv_leases", "Calls whose blocks a prefill node is keeping", "leases")
        gauge("draft_ready", "0 while the draft model is being built", "draft_ready")
        self._totals = {
            "drafts": counter("spec_decode_num_draft_tokens", "Draft tokens that were checked"),
            "accepted_drafts": counter("spec_decode_num_accepted_tokens", "Draft tokens that were right"),
            "preemptions": counter("num_preemptions", "Replies preempted for lack of cache blocks"),
            "pulled_blocks": counter("kv_pulled_blocks", "Blocks that a decode node got from a prefill node"),
            "missed_blocks": counter("kv_missed_blocks", "Prompt blocks that a decode node had to compute"),
            "pull_seconds": counter("kv_pull_seconds", "Time spent pulling blocks"),
        }
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens")
        self.prefix_hits = counter("prefix_cache_hit_tokens", "Prompt tokens found in the prefix cache")
        self.generation_tokens = counter("generation_tokens", "Generated tokens")
        self.reasoning_tokens = counter("reasoning_tokens", "Thinking tokens")
        self.reasoning_ends = counter("reasoning_ends", "Thinking blocks that ended", "reason")
        self.successes = counter("request_success", "Replies that finished")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token", SECONDS)
        self.per_token = histogram("time_per_output_token_seconds", "A reply's mean token gap", SECONDS)
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token", SECONDS)
        self.prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt", TOKENS)
        self.reply_sizes = histogram("request_generation_tokens", "Tokens in a reply", TOKENS)
        for reason in list(ThinkingEnd)[1:]:
            self.reasoning_ends.labels(reason.name.lower())

    def observe_step(self, stats: EngineStats) -> None:
        for stat, total in self._totals.items():
            if growth := getattr(stats, stat) - getattr(self._stats, stat):
                total.inc(growth)
        self._stats = stats


class ReplyMeter:
    """Records one reply as its tokens arrive."""

    def __init__(self, metrics: Metrics, arrived: float, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._arrived = self._first_token = arrived
        self._prompt_tokens = prompt_tokens
        self._tokens = 0

    def observe(self, output: TokenOutput, *, finished: bool) -> None:
        metrics = self._metrics
        self._tokens += 1
        metrics.generation_tokens.inc()
        if output.label == Label.THINKING:
            metrics.reasoning_tokens.inc()
        if output.thinking_end:
            metrics.reasoning_ends.labels(output.thinking_end.name.lower()).inc()
        if output.prompt:
            self._first_token = time.monotonic()
            metrics.first_token.observe(self._first_token - self._arrived)
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.prompt_sizes.observe(self._prompt_tokens)
            metrics.prefix_hits.inc(output.prompt.cached_tokens)
        if finished:
            now = time.monotonic()
            metrics.successes.inc()
            metrics.latency.observe(now - self._arrived)
            metrics.reply_sizes.observe(self._tokens)
            if self._tokens > 1:
                metrics.per_token.observe((now - self._first_token) / (self._tokens - 1))
