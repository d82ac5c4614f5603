"""Runs one API call's requests on the engine process, whatever dialect the call came in."""

import logging
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.metrics.reply_meter import ReplyMeter
from fastdeploy_lite.output.choice import Delta
from fastdeploy_lite.output.reply import Reply
from fastdeploy_lite.request import Finish

logger = logging.getLogger(__name__)

# After a slow reader has held us up, its backlog is written in pieces, so that others get their turn.
MAX_DELTAS_AT_ONCE = 256

Trace = Callable[[Sequence[ReplyMeter], dict[str, Any]], None]


async def generate(
    engine: EngineClient, metrics: Metrics, trace: Trace | None, reply: Reply, arrived: float
) -> AsyncGenerator[list[Delta], None]:
    """Yields no deltas when the engine accepts, and then those that have come in since the last yield.

    Closing it frees the engine's resources.
    """
    requests = reply.requests_arrived_at(arrived)
    inbox = engine.submit(requests, reply.names)
    metrics.calls.inc()
    meters = {request.id: ReplyMeter(metrics, request) for request in requests}
    unfinished, failure = len(meters), None
    try:
        while unfinished:
            deltas: list[Delta] = []
            while unfinished and len(deltas) < MAX_DELTAS_AT_ONCE and not (deltas and inbox.empty()):
                output = await inbox.get()
                if output is None:
                    break
                if isinstance(output, RequestError):
                    raise output
                writer = reply.writers[output.request_id]
                if writer.finished:
                    continue
                if output.finish == Finish.PREEMPTED:
                    message = f"Request {reply.title} was preempted: not enough blocks on the decode node."
                    raise RequestError(f"{message} Send it again, or add decode capacity.", status=500)
                deltas.append(writer.write(output))
                if output.prompt:
                    meters[output.request_id].start(inbox.admitted[output.request_id], output.prompt)
                meters[output.request_id].observe(output)
                if writer.finish_reason:
                    meters[output.request_id].finish(writer.finish_reason)
                    unfinished -= 1
                    engine.release([output.request_id])
            yield deltas
    except RequestError as error:
        failure = error
        raise
    finally:
        engine.release(reply.writers)
        for meter in meters.values():
            meter.end("error" if failure else "abort")
        _log(reply, time.monotonic() - arrived)
        if trace:
            trace(list(meters.values()), _facts(reply, failure))


def _finish_reasons(reply: Reply) -> list[str]:
    return sorted({writer.finish_reason or "unfinished" for writer in reply.writers.values()})


def _facts(reply: Reply, failure: RequestError | None) -> dict[str, Any]:
    """Under the names of OpenTelemetry's conventions for generative AI."""
    usage = reply.usage()
    return {
        "gen_ai.response.id": reply.name,
        "gen_ai.response.finish_reasons": _finish_reasons(reply),
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    } | ({"error.type": str(failure.status)} if failure else {})


def _log(reply: Reply, seconds: float) -> None:
    usage = reply.usage()
    logger.info(
        "Request %s: %s after %.2f s; %d prompt tokens (%d cached), %d generated (%d thinking)",
        reply.title,
        ", ".join(_finish_reasons(reply)),
        seconds,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        usage.reasoning_tokens,
    )
