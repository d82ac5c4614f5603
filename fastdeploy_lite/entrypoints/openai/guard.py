"""What is checked before a request reaches a route: the key, the port, the body's size and the load."""

import secrets
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_lite.entrypoints.openai.responses import error_response
from fastdeploy_lite.entrypoints.playground.page import PLAYGROUND_PATH
from fastdeploy_lite.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
OPEN_PATHS = ("/health", "/ping")


def _too_large() -> RequestError:
    return RequestError(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.", status=413)


def _is_work(scope: Scope) -> bool:
    """answer_now sheds load, so a full server still takes it."""
    return scope["method"] == "POST" and not scope["path"].endswith("/answer_now")


class Guard:
    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], max_concurrency: int, metrics_port: int | None
    ) -> None:
        self._app = app
        self._keys = [key.encode() for key in api_keys]
        self._max_concurrency = max_concurrency
        self._metrics_port = metrics_port
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        if refusal := self._refusal(scope):
            return await error_response(scope["path"], refusal)(scope, receive, send)
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise _too_large()
            return message

        is_work = _is_work(scope)
        self._in_flight += is_work
        try:
            return await self._app(scope, receive_within_limit, send)
        finally:
            self._in_flight -= is_work

    def _refusal(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        # The playground holds no data, and is where a person enters the key.
        is_public = (scope["method"], scope["path"]) == ("GET", PLAYGROUND_PATH)
        if self._keys and not is_public and not self._is_authorized(headers):
            message = "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            return RequestError(message, status=401, code="invalid_api_key")
        if scope["server"][1] == self._metrics_port and scope["path"] != "/metrics":
            return RequestError("This port serves only /metrics.", status=404)
        if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
            return _too_large()
        if _is_work(scope) and self._in_flight >= self._max_concurrency:
            message = (
                f"{self._max_concurrency} requests are open, which is --max-concurrency. Try again later."
            )
            return RequestError(message, status=429, code="rate_limit_exceeded")
        return None

    def _is_authorized(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.getlist("x-api-key") + [bearer] * (scheme.lower() == "bearer")
        return any(
            secrets.compare_digest(given.encode("latin-1").strip(), key)
            for given in offered
            for key in self._keys
        )
