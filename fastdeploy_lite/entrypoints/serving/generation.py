"""Runs one API call's requests on the engine process, whatever dialect the call came in."""

import logging
import time
from collections.abc import AsyncGenerator

from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.metrics.metrics import Metrics, ReplyMeter
from fastdeploy_lite.output.choice import Delta
from fastdeploy_lite.output.reply import Reply
from fastdeploy_lite.request import Finish

logger = logging.getLogger(__name__)

# After a slow reader has held us up, its backlog is written in pieces, so that others get their turn.
MAX_DELTAS_AT_ONCE = 256


async def generate(
    engine: EngineClient, metrics: Metrics, reply: Reply, arrived: float
) -> AsyncGenerator[list[Delta], None]:
    """Yields no deltas when the engine accepts, and then those that have come in since the last yield.

    Closing it frees the engine's resources.
    """
    meters = {request.id: ReplyMeter(metrics, arrived, len(request.prompt)) for request in reply.requests}
    inbox = engine.submit(reply.requests_arrived_at(arrived), reply.names)
    try:
        while meters:
            deltas: list[Delta] = []
            while meters and len(deltas) < MAX_DELTAS_AT_ONCE and not (deltas and inbox.empty()):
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
                meters[output.request_id].observe(output, finished=writer.finished)
                if writer.finished:
                    del meters[output.request_id]
                    engine.release([output.request_id])
            yield deltas
    finally:
        engine.release(reply.writers)
        _log(reply, time.monotonic() - arrived)


def _log(reply: Reply, seconds: float) -> None:
    usage = reply.usage()
    logger.info(
        "Request %s: %s after %.2f s; %d prompt tokens (%d cached), %d generated (%d thinking)",
        reply.title,
        ", ".join(sorted({writer.finish_reason or "unfinished" for writer in reply.writers.values()})),
        seconds,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.completion_tokens,
        usage.reasoning_tokens,
    )
