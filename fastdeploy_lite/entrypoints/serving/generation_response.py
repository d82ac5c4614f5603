"""An HTTP response, whole or streamed, that stops its work when the client goes away."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Protocol

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from fastdeploy_lite.entrypoints.serving.accounting import FAILURE
from fastdeploy_lite.entrypoints.serving.encoding import Json, json_response
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.output.choice import Delta, Runs
from fastdeploy_lite.output.reply import Reply

# Proxies and clients drop a stream that is silent for long, as one is while it queues or prefills.
KEEP_ALIVE_SECONDS = 3
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Format(Protocol):
    """How an API writes one reply."""

    reply: Reply
    fields: Json

    def whole(self, deltas: list[Delta]) -> Json: ...

    def stream_delta(self, delta: Delta) -> bytes: ...

    def stream_keep_alive(self) -> bytes: ...

    def stream_failure(self, error: RequestError) -> bytes: ...

    def stream_ending(self) -> bytes: ...


class GenerationResponse(Response):
    """Starlette notices a disconnect only while it streams; this one does for whole replies too."""

    def __init__(
        self, form: Format, generate: Callable[[], AsyncGenerator[list[Delta], None]], *, stream: bool
    ) -> None:
        super().__init__()
        self._form = form
        self._generate = generate
        self._streams = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(scope, send) if self._streams else self._whole(scope, send)
        sending = asyncio.create_task(work)
        # The body has been read, so the next message is the disconnect.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            sending.cancel()
        if sending.done():
            sending.result()

    async def _whole(self, scope: Scope, send: Send) -> None:
        self._form.reply.check_whole_size()
        runs = Runs()
        async with aclosing(self._generate()) as batches:
            async for batch in batches:
                runs.extend(batch)
        # `__call__` listens for the disconnect.
        await json_response(self._form.whole(runs.deltas))(scope, asyncio.Queue[Message]().get, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        written_at = time.monotonic()

        async def write(body: bytes, more: bool = True) -> None:
            nonlocal written_at
            written_at = time.monotonic()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(written_at + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= written_at + KEEP_ALIVE_SECONDS:
                    await write(self._form.stream_keep_alive())

        async with aclosing(self._generate()) as batches:
            await anext(batches)  # a refusal is raised here, and gets its status
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            keeper = asyncio.create_task(keep_alive())
            try:
                async for batch in batches:
                    await write(b"".join(map(self._form.stream_delta, batch)))
                ending = self._form.stream_ending()
            except RequestError as error:
                scope[FAILURE], ending = error, self._form.stream_failure(error)
            finally:
                keeper.cancel()
        await write(ending, more=False)
