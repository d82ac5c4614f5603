"""JSON as a response's body, and as a server-sent event."""

from typing import Any

import msgspec
from starlette.responses import Response

Json = dict[str, Any]

KEEP_ALIVE = b": keep-alive\n\n"  # a comment, which clients skip

_encode = msgspec.json.Encoder().encode


def json_response(body: Any, status: int = 200) -> Response:
    return Response(_encode(body), status, media_type="application/json")


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % _encode(body)


def named_event(body: Json) -> bytes:
    return b"event: %b\n%b" % (body["type"].encode(), event(body))
