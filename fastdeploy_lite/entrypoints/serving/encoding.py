"""JSON as a response's body, and as a server-sent event."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import islice
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse

Json = dict[str, Any]

KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip
ITEMS_AT_ONCE = 64
_GAP = b"\0"  # JSON escapes it everywhere else

_encode = msgspec.json.Encoder(enc_hook=list).encode


def json_response(body: Any, status: int = 200) -> Response:
    """An iterator in `body` is an array too long to hold, which is written as the client reads it."""
    arrays: list[Iterator[Any]] = []

    def leave_gap(array: Iterator[Any]) -> msgspec.Raw:
        arrays.append(array)
        return msgspec.Raw(_GAP)

    frame = msgspec.json.encode(body, enc_hook=leave_gap)
    if arrays:
        return StreamingResponse(_filled(frame, arrays), status, media_type="application/json")
    return Response(frame, status, media_type="application/json")


async def _filled(frame: bytes, arrays: list[Iterator[Any]]) -> AsyncIterator[bytes]:
    *heads, tail = frame.split(_GAP)
    for head, array in zip(heads, arrays, strict=True):
        yield head + _encode(list(islice(array, ITEMS_AT_ONCE)))[:-1]
        while items := list(islice(array, ITEMS_AT_ONCE)):
            await asyncio.sleep(0)
            yield b"," + _encode(items)[1:-1]
        await asyncio.sleep(0)
        yield b"]"
    yield tail


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))
