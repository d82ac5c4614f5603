"""The routes of OpenAI's Responses API."""

from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.dialects.responses.exchange import Exchange
from fastdeploy_lite.entrypoints.dialects.responses.format import failed_stream
from fastdeploy_lite.entrypoints.dialects.responses.history import History, NotStoredError
from fastdeploy_lite.entrypoints.dialects.responses.store import ResponseStore
from fastdeploy_lite.entrypoints.serving.accounting import FAILURE
from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.entrypoints.serving.guard import accepted_key
from fastdeploy_lite.errors import RequestError, TooLongError


def _is_codex(request: Request) -> bool:
    """It recognises an overflow only in a stream, and otherwise cannot even compact the conversation."""
    return request.headers.get("originator", "").lower().startswith("codex")


def add_responses_routes(app: FastAPI, calls: Calls, options: ServerOptions) -> None:
    store = ResponseStore(options.responses_store_mib << 20, options.responses_store_seconds)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        exchange = Exchange(store, accepted_key(request.scope))
        try:
            response = await calls.generate(request, exchange.translate, may_grow=True)
        except RequestError as error:
            if isinstance(error, NotStoredError) and exchange.is_handed_over:
                # The decode node has the history. The router goes on to it only after a 200 from here,
                # and puts this count in the reply.
                return json_response({"usage": {"input_tokens_details": {"cached_tokens": 0}}})
            if isinstance(error, TooLongError) and exchange.streams and _is_codex(request):
                request.scope[FAILURE] = error
                return failed_stream(error)
            raise
        return exchange.stored_if_cut_off(response)

    @app.post("/v1/responses/input_tokens")
    async def count_responses_tokens(request: Request) -> Response:
        exchange = Exchange(store, accepted_key(request.scope))
        count = await calls.prepare(request, exchange.count_tokens, may_grow=True)
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    @app.get("/v1/responses/{id}")
    async def fetch_response(request: Request, id: str, cache_salt: str = "") -> Response:
        """A stored response. One that was made with a cache_salt needs it here too."""
        if request.query_params.get("stream", "").lower() == "true":
            raise RequestError("A stored response's events are not kept. Fetch it without stream.", "stream")
        history = History(store, accepted_key(request.scope), cache_salt)
        return Response(history.fetch(id), media_type="application/json")

    @app.delete("/v1/responses/{id}")
    async def delete_response(request: Request, id: str, cache_salt: str = "") -> Response:
        History(store, accepted_key(request.scope), cache_salt).delete(id)
        return json_response({"id": id, "object": "response.deleted", "deleted": True})
