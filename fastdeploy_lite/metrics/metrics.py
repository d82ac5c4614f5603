"""Prometheus metrics, under FastDeploy's names where it has one."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from fastdeploy_lite.config import Config
from fastdeploy_lite.request import EngineLimits, EngineStats, ThinkingEnd

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
TOKENS = tuple(4**power for power in range(1, 10))
FINISH_REASONS = ("stop", "length", "tool_calls", "abort", "error")
ERROR_STATUSES = (400, 401, 403, 404, 405, 408, 413, 429, 500, 503)


class Metrics:
    def __init__(self, config: Config, limits: EngineLimits) -> None:
        self.registry = CollectorRegistry()
        # Until the engine's first report.
        self._stats = EngineStats(draft_ready=False, free_blocks=limits.blocks, empty_blocks=limits.blocks)
        self._prompts = self._hit_prompts = self._prompt_tokens = self._hit_tokens = 0
        self._add_gauges(config, limits)

        counter, histogram = self._counter, self._histogram
        self._totals = {
            "drafts": counter("spec_decode_num_draft_tokens", "Draft tokens that were checked"),
            "accepted_drafts": counter("spec_decode_num_accepted_tokens", "Draft tokens that were right"),
            "preemptions": counter("num_preemptions", "Replies set aside for blocks or for another call"),
            "pulled_blocks": counter("kv_pulled_blocks", "Blocks that a decode node got from a prefill node"),
            "missed_blocks": counter("kv_missed_blocks", "Prompt blocks that a decode node had to compute"),
            "failed_pulls": counter("send_cache_failed_num", "Hand-overs that did not bring every block"),
            "pull_seconds": counter("kv_pull_seconds", "Time spent pulling blocks"),
        }
        self._prompt_total = counter("prompt_tokens", "Prompt tokens")
        self._hit_totals = [
            counter(name, "Prompt tokens found in the prefix cache")
            for name in ("prefix_cache_hit_tokens", "prefix_cache_token_num")
        ]
        self.generation_tokens = counter("generation_tokens", "Generated tokens")
        self.reasoning_tokens = counter("reasoning_tokens", "Thinking tokens")
        self.calls = counter("requests_number", "Calls that reached the engine")
        self.successes = counter("request_success", "Replies that finished")
        ends = (reason.name.lower() for reason in list(ThinkingEnd)[1:])
        self.reasoning_ends = self._by("reason", ends, "reasoning_ends", "Thinking blocks that ended")
        self.finishes = self._by("reason", FINISH_REASONS, "request_finishes", "Replies that ended")
        self.errors = self._by("status", ERROR_STATUSES, "request_errors", "Calls that got an error")

        self.queue = histogram("request_queue_time_seconds", "From arrival to admission")
        self.prefill = histogram("request_prefill_time_seconds", "From admission to first token")
        self.decode = histogram("request_decode_time_seconds", "From first token to last")
        self.inference = histogram("request_inference_time_seconds", "From admission to last token")
        self.first_token = histogram("time_to_first_token_seconds", "From arrival to first token")
        self.per_token = histogram("time_per_output_token_seconds", "A reply's mean token gap")
        self.latency = histogram("e2e_request_latency_seconds", "From arrival to last token")
        self._prompt_sizes = histogram("request_prompt_tokens", "Tokens in a prompt", TOKENS)
        self.reply_sizes = histogram("request_generation_tokens", "Tokens in a reply", TOKENS)
        self.max_tokens = histogram("request_params_max_tokens", "Tokens that a reply may have", TOKENS)

    def observe_step(self, stats: EngineStats) -> None:
        for stat, total in self._totals.items():
            if growth := getattr(stats, stat) - getattr(self._stats, stat):
                total.inc(growth)
        self._stats = stats

    def observe_prompt(self, tokens: int, cached: int) -> None:
        self._prompts += 1
        self._hit_prompts += bool(cached)
        self._prompt_tokens += tokens
        self._hit_tokens += cached
        self._prompt_total.inc(tokens)
        self._prompt_sizes.observe(tokens)
        for total in self._hit_totals:
            total.inc(cached)

    def _add_gauges(self, config: Config, limits: EngineLimits) -> None:
        def gauge(name: str, meaning: str, read: Callable[[EngineStats], float]) -> None:
            metric = Gauge(f"fastdeploy:{name}", meaning, registry=self.registry)
            metric.set_function(lambda: read(self._stats))

        slots, blocks = limits.slots, limits.blocks
        gauge("num_requests_running", "Replies being generated", lambda now: now.running)
        gauge("num_requests_waiting", "Replies waiting for a slot or for blocks", lambda now: now.waiting)
        gauge("batch_size", "Replies being generated", lambda now: now.running)
        gauge("available_batch_size", "Free slots", lambda now: slots - now.running)
        gauge("max_batch_size", "Slots", lambda _: slots)
        gauge("gpu_cache_usage_perc", "Share of blocks in use", lambda now: 1 - now.free_blocks / blocks)
        gauge("available_gpu_resource", "Share of blocks not in use", lambda now: now.free_blocks / blocks)
        gauge("available_gpu_block_num", "Blocks that no request holds", lambda now: now.free_blocks)
        gauge("free_gpu_block_num", "Blocks that hold no prefix either", lambda now: now.empty_blocks)
        gauge("max_gpu_block_num", "Blocks in the cache", lambda _: blocks)
        gauge(
            "hit_req_rate", "Share of prompts with a hit", lambda _: self._hit_prompts / (self._prompts or 1)
        )
        gauge(
            "hit_token_rate", "Share of tokens hit", lambda _: self._hit_tokens / (self._prompt_tokens or 1)
        )
        gauge("kv_leases", "Calls whose blocks a prefill node is keeping", lambda now: now.leases)
        gauge("draft_ready", "0 while the draft model is being built", lambda now: now.draft_ready)
        settings = {name: str(getattr(config, name)) for name in ("block_size", "enable_prefix_caching")}
        Info("fastdeploy:cache_config", "The cache's settings", registry=self.registry).info(
            settings | {"total_block_num": str(blocks)}
        )

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"fastdeploy:{name}", meaning, labels, registry=self.registry)

    def _by(self, label: str, values: Iterable[object], name: str, meaning: str) -> Counter:
        """Each series starts at 0, or an alert would miss its first rise."""
        counter = self._counter(name, meaning, label)
        for value in values:
            counter.labels(value)
        return counter

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
        return Histogram(f"fastdeploy:{name}", meaning, buckets=buckets, registry=self.registry)
