"""Gives every response an X-Request-Id, and counts and logs those that are errors."""

import logging
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.output.reply import SHOWN_ID_CHARACTERS

logger = logging.getLogger(__name__)

REQUEST_ID = "x-request-id"
# What the layers within leave in the scope.
REPLY_ID, FAILURE = "reply_id", "failure"


def _request_id(scope: Scope) -> str:
    """The caller's own, or else the reply's id. `answer_now` and the log know both."""
    return Headers(scope=scope).get(REQUEST_ID) or scope.setdefault(REPLY_ID, f"req_{uuid.uuid4().hex}")


class Accounting:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID] = _request_id(scope)
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if error := scope.get(FAILURE):
                self._record(scope, error)

    def _record(self, scope: Scope, error: RequestError) -> None:
        """Without the message, which may quote the request's text."""
        self._metrics.errors.labels(error.status).inc()
        logger.log(
            logging.INFO if error.status < 500 else logging.WARNING,
            "Request %r got %d on %s %r%s%s",
            _request_id(scope)[:SHOWN_ID_CHARACTERS],
            error.status,
            scope["method"],
            scope["path"][:SHOWN_ID_CHARACTERS],
            f": {error.code}" if error.code else "",
            f", in the field {error.param[:SHOWN_ID_CHARACTERS]!r}" if error.param else "",
        )
