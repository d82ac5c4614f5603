"""OpenTelemetry spans: one for a call, and within it each choice's queue, prefill, thinking and answer."""

import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from fastdeploy_lite.errors import startup_step
from fastdeploy_lite.metrics.reply_meter import ReplyMeter

ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
MOST_TRACED_CHOICES = 16
EXPORT_SECONDS = 3  # a collector that is down delays the server's exit by this much


class Tracer:
    """Spans are made when a call ends, from the times that its meters kept, so a token costs nothing."""

    def __init__(self, endpoint: str | None) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        os.environ.setdefault("OTEL_SERVICE_NAME", "fastdeploy-lite")
        provider = TracerProvider()
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint, timeout=EXPORT_SECONDS)))
        self._tracer = provider.get_tracer("fastdeploy_lite")
        self._trace, self._parent_in = trace, propagate.extract

    def record(
        self, name: str, headers: Mapping[str, str], meters: Sequence[ReplyMeter], facts: Mapping[str, Any]
    ) -> None:
        epoch = time.time_ns() - time.monotonic_ns()

        def stamp(seconds: float) -> int:
            return epoch + round(seconds * 1e9)

        parent, kind = self._parent_in(headers), self._trace.SpanKind.SERVER
        call = self._tracer.start_span(name, parent, kind, facts, start_time=stamp(meters[0].arrived))
        within = self._trace.set_span_in_context(call)
        for index, meter in enumerate(meters[:MOST_TRACED_CHOICES]):
            for stage, start, end in meter.stages():
                span = self._tracer.start_span(
                    stage, within, attributes={"choice": index}, start_time=stamp(start)
                )
                span.end(stamp(end))
        if "error.type" in facts:
            call.set_status(self._trace.StatusCode.ERROR)
        call.end()


def start_tracing(endpoint: str | None) -> Tracer | None:
    """The variables are often set for other programs, so they count only where the extra is installed."""
    if endpoint:
        with startup_step("--otlp-traces-endpoint needs `pip install 'fastdeploy-lite[tracing]'`"):
            return Tracer(endpoint)
    try:
        return Tracer(None) if any(map(os.environ.get, ENDPOINT_VARIABLES)) else None
    except ImportError:
        return None
