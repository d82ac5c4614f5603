"""One call to the Responses API, from the history that it refers to until its reply is stored."""

from functools import partial
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from fastdeploy_lite.entrypoints.completions.prepare import parse
from fastdeploy_lite.entrypoints.dialects import prepare
from fastdeploy_lite.entrypoints.dialects.responses.format import ResponsesFormat
from fastdeploy_lite.entrypoints.dialects.responses.history import History, input_text
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.dialects.responses.store import ResponseStore
from fastdeploy_lite.entrypoints.serving.calls import Call, Calls


class Exchange:
    def __init__(self, store: ResponseStore, api_key: bytes | None) -> None:
        self._store = store
        self._api_key = api_key
        self._form: ResponsesFormat | None = None
        self.streams = False
        self.is_handed_over = False  # a decode node will get the same request, and make the reply

    def translate(self, calls: Calls, body: bytes) -> Call:
        history, asked = self._read(calls, body)
        is_stored = asked.store and not self.is_handed_over
        keep = partial(history.keep, input_text(asked)) if is_stored else lambda _: False
        return prepare.translate(calls, asked, partial(self._format, keep=keep))

    def count_tokens(self, calls: Calls, body: bytes) -> int:
        return prepare.count_tokens(calls, self._read(calls, body)[1])

    def stored_if_cut_off(self, response: Response) -> Response:
        assert self._form
        return _Cancelling(response, self._form)

    def _read(self, calls: Calls, body: bytes) -> tuple[History, ResponsesRequest]:
        asked = parse(calls, ResponsesRequest, body)
        self.streams = asked.stream
        self.is_handed_over = calls.hand_over.passes_on(asked.kv_transfer_params)
        history = History(self._store, self._api_key, asked.cache_salt)
        return history, history.resolved(asked)

    def _format(self, *common: Any, **own: Any) -> ResponsesFormat:
        self._form = ResponsesFormat(*common, **own)
        return self._form


class _Cancelling(Response):
    def __init__(self, response: Response, form: ResponsesFormat) -> None:
        super().__init__()
        self._response = response
        self._form = form

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._response(scope, receive, send)
        finally:
            self._form.cancel()
