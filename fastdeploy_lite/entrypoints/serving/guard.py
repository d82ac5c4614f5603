"""What is checked before a request reaches a route: the key, the port, the body and the load."""

import asyncio
import os
import secrets
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_lite.entrypoints.playground.page import PLAYGROUND_PATH
from fastdeploy_lite.entrypoints.serving.error_shapes import error_response
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.errors import RequestError

MAX_BODY_BYTES = 16 * 2**20
KEY_IN_SCOPE = "api_key"
OPEN_PATHS = ("/health", "/ping")


def _too_large() -> RequestError:
    return RequestError(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.", status=413)


def _is_work(scope: Scope) -> bool:
    """answer_now sheds load, so a full server still takes it. Rendering has a limit of its own."""
    return scope["method"] == "POST" and not scope["path"].endswith(("/answer_now", "/playground/render"))


def accepted_key(scope: Scope) -> bytes | None:
    """The API key that let the request in. None on a server without keys."""
    return scope.get(KEY_IN_SCOPE)


class Guard:
    def __init__(self, app: ASGIApp, options: ServerOptions, metrics_port: int | None) -> None:
        self._app = app
        # A key from a file often ends in a line break, which no header can carry.
        self._keys = [os.fsencode(key).strip() for key in options.api_key]
        self._max_concurrency = options.max_concurrency
        self._seconds = options.client_timeout
        self._metrics_port = metrics_port
        self._in_flight = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        scope[KEY_IN_SCOPE] = self._matching_key(Headers(scope=scope))
        if refusal := self._refusal(scope):
            return await error_response(scope, refusal)(scope, receive, send)
        holds_place = _is_work(scope)
        self._in_flight += holds_place

        def leave() -> None:
            nonlocal holds_place
            self._in_flight, holds_place = self._in_flight - holds_place, False

        async def send_and_leave(message: Message) -> None:
            await send(message)
            # At once, since the client's next request can be here before the app has returned.
            if message["type"] == "http.response.body" and not message.get("more_body"):
                leave()

        try:
            return await self._app(scope, self._within_limits(receive), send_and_leave)
        finally:
            leave()

    def _within_limits(self, receive: Receive) -> Receive:
        """A body that never ends would keep its place among the open requests, and hold up a drain."""
        size, unfinished, deadline = 0, True, time.monotonic() + self._seconds

        async def receive_within_limits() -> Message:
            nonlocal size, unfinished
            try:
                message = await asyncio.wait_for(
                    receive(), deadline - time.monotonic() if unfinished else None
                )
            except asyncio.TimeoutError:
                late = f"The body did not arrive in {self._seconds} s, which is --client-timeout."
                raise RequestError(late, status=408) from None
            size, unfinished = size + len(message.get("body", b"")), message.get("more_body", False)
            if size > MAX_BODY_BYTES:
                raise _too_large()
            return message

        return receive_within_limits

    def _refusal(self, scope: Scope) -> RequestError | None:
        headers = Headers(scope=scope)
        # The playground holds no data, and is where a person enters the key.
        is_public = (scope["method"], scope["path"]) == ("GET", PLAYGROUND_PATH)
        if self._keys and not is_public and not accepted_key(scope):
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

    def _matching_key(self, headers: Headers) -> bytes | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.getlist("x-api-key") + [bearer] * (scheme.lower() == "bearer")
        matches = (
            key
            for given in offered
            for key in self._keys
            if secrets.compare_digest(given.encode("latin-1").strip(), key)
        )
        return next(matches, None)
