"""Sends one row through the server's own routes, without a socket, and writes its line of the output."""

import asyncio
import logging
from typing import Any, Literal

import msgspec
from starlette.types import ASGIApp, Message

from fastdeploy_lite.entrypoints.batch.files import Row, custom_id_of
from fastdeploy_lite.entrypoints.serving.accounting import FAILURE, REPLY_ID
from fastdeploy_lite.entrypoints.serving.guard import MAX_BODY_BYTES
from fastdeploy_lite.errors import RequestError

logger = logging.getLogger(__name__)


class _Call(msgspec.Struct):
    custom_id: str
    body: msgspec.Raw
    url: Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    method: Literal["POST"] = "POST"


class _Delivery(msgspec.Struct):
    stream: bool | None = None


def _call_in(row: Row) -> _Call:
    if len(row.text) > MAX_BODY_BYTES:
        raise RequestError(f"The row is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    try:
        call = msgspec.json.decode(row.text, type=_Call)
        streams = msgspec.json.decode(call.body, type=_Delivery, strict=False).stream
    except (ValueError, RecursionError) as error:
        raise RequestError(f"This is not a request in the Batch format, in UTF-8: {error}.") from None
    if streams:
        raise RequestError("A batch cannot stream. Remove `stream` from the body.")
    if row.first_line != row.line:
        raise RequestError(f"Line {row.first_line} has the same custom_id.", code="duplicate_custom_id")
    return call


async def _respond(app: ASGIApp, call: _Call) -> tuple[dict[str, Any], RequestError | None]:
    scope = {"type": "http", "method": "POST", "path": call.url, "query_string": b"", "headers": []}
    scope["server"] = ("127.0.0.1", 0)
    sent: list[Message] = []
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": bytes(call.body)})

    async def send(message: Message) -> None:
        sent.append(message)

    try:
        await app(scope, received.get, send)
    except Exception:  # the app has sent a 500, and the other rows go on
        logger.exception("A row failed")
    body = msgspec.Raw(b"".join(message["body"] for message in sent[1:]))
    failure = scope.get(FAILURE)
    response = {"status_code": sent[0]["status"], "request_id": scope.get(REPLY_ID), "body": body}
    return response, failure if isinstance(failure, RequestError) else None


async def run_row(app: ASGIApp, row: Row) -> tuple[bytes, bool]:
    """Returns the line, and whether it is an error."""
    try:
        response, failure = await _respond(app, _call_in(row))
    except RequestError as refusal:
        response, failure = None, refusal
    error = failure and {"code": failure.code or "invalid_request", "message": str(failure), "line": row.line}
    result = {"id": row.id, "custom_id": custom_id_of(row.text), "response": response, "error": error}
    return msgspec.json.encode(result), bool(failure)
