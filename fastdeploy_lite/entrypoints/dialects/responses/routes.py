"""The routes of OpenAI's Responses API."""

from functools import partial

from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.dialects.prepare import count_tokens, translate
from fastdeploy_lite.entrypoints.dialects.responses.format import ResponsesFormat
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.dialects.translation import STATELESS
from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response
from fastdeploy_lite.errors import RequestError


def add_responses_routes(app: FastAPI, calls: Calls) -> None:
    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await calls.generate(request, partial(translate, ResponsesRequest, ResponsesFormat))

    @app.post("/v1/responses/input_tokens")
    async def count_responses_tokens(request: Request) -> Response:
        count = await calls.prepare(request, partial(count_tokens, ResponsesRequest))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    app.add_route("/v1/responses/resp_{rest:path}", _refuse_stored, ["GET", "POST", "DELETE"])


async def _refuse_stored(_: Request) -> Response:
    raise RequestError(STATELESS)
