"""Takes a call from its body to its response, whichever API it came through."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from fastapi import Request, Response

from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.serving.accounting import REPLY_ID, REQUEST_ID
from fastdeploy_lite.entrypoints.serving.generation import generate
from fastdeploy_lite.entrypoints.serving.generation_response import Format, GenerationResponse
from fastdeploy_lite.entrypoints.serving.hand_over import HandOver
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.processor import InputProcessor
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.job import Job
from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.metrics.tracing import Tracer
from fastdeploy_lite.output.reply import Reply

# A body this small is prepared sooner than a thread could be woken for it.
INLINE_BODY_BYTES = 4096


class Delivery(Protocol):
    """The fields of a request that say how its reply travels."""

    stream: bool
    kv_transfer_params: dict[str, Any]


Prepared = TypeVar("Prepared")
Call = tuple[Delivery, list[Job], Callable[..., Format]]


@dataclass(frozen=True, slots=True)
class Calls:
    model_names: tuple[str, ...]
    tokenizer: Tokenizer
    processor: InputProcessor
    engine: EngineClient
    metrics: Metrics
    tracer: Tracer | None
    hand_over: HandOver
    takes_any_name: bool
    can_reason: bool
    one_call: int | None = None  # that every request is part of, so that steps are not kept short for sharing

    @property
    def model_name(self) -> str:
        """The one that replies carry."""
        return self.model_names[0]

    async def generate(
        self, request: Request, prepare: Callable[["Calls", bytes], Call], *, may_grow: bool = False
    ) -> Response:
        arrived = time.monotonic()
        call, jobs, format_for = await self.prepare(request, prepare, may_grow=may_grow)
        jobs, fields = self.hand_over.apply(jobs, call.kv_transfer_params, request.scope["server"][0])
        form = format_for(Reply(jobs, self.tokenizer.shown_bytes), self.model_name, self.tokenizer)
        form.fields, form.reply.call = fields, self.one_call
        form.reply.given_id = request.headers.get(REQUEST_ID)
        request.scope[REPLY_ID] = form.reply.name
        name = f"POST {request.scope['path']}"
        trace = partial(self.tracer.record, name, request.headers) if self.tracer else None
        batches = partial(generate, self.engine, self.metrics, trace, form.reply, arrived)
        return GenerationResponse(form, batches, stream=call.stream)

    async def prepare(
        self, request: Request, prepare: Callable[["Calls", bytes], Prepared], *, may_grow: bool = False
    ) -> Prepared:
        """`may_grow` is for a body that can refer to far more text than it has."""
        body = await request.body()
        quick = len(body) <= INLINE_BODY_BYTES and not (may_grow or self.processor.reads_images)
        return prepare(self, body) if quick else await asyncio.to_thread(prepare, self, body)

    def check_model(self, name: str) -> None:
        if not self.takes_any_name and name not in (*self.model_names, "default"):
            message = f"The model {name[:200]!r} is not served here. Use {self.model_name!r} or 'default'."
            raise RequestError(message, "model", status=404, code="model_not_found")
