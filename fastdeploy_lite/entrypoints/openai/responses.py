"""HTTP responses that stop their work when the client goes away."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fastdeploy_lite.entrypoints.openai.formats import ReplyFormat, error_body
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.output.choice import Delta

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_encode = msgspec.json.Encoder().encode


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def error_response(error: RequestError) -> Response:
    return json_response(error_body(error), error.status)


def _event(body: Any) -> bytes:
    return b"data: %b\n\n" % _encode(body)


class GenerationResponse(Response):
    """Starlette notices a disconnect only while it streams; this one does for whole replies too."""

    def __init__(self, form: ReplyFormat, generate: Callable[[], AsyncGenerator[list[Delta], None]]) -> None:
        super().__init__()
        self._form = form
        self._generate = generate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = self._stream(send) if self._form.request.stream else self._whole(scope, receive, send)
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

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._generate()) as batches:
            deltas = [delta async for batch in batches for delta in batch]
        await json_response(self._form.whole(deltas))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def write(body: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async with aclosing(self._generate()) as batches:
            await anext(batches)  # a refusal is raised here, and gets its status
            await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
            try:
                async for batch in batches:
                    await write(b"".join([_event(self._form.chunk(delta)) for delta in batch]))
            except RequestError as error:
                return await write(_event(error_body(error)), more=False)
        usage = _event(self._form.usage_chunk()) if self._form.request.stream_options.include_usage else b""
        return await write(usage + b"data: [DONE]\n\n", more=False)
