"""The routes of Anthropic's Messages API."""

from functools import partial

from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.dialects.anthropic.format import MessagesFormat
from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from fastdeploy_lite.entrypoints.dialects.prepare import count_tokens, translate
from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response


def add_anthropic_routes(app: FastAPI, calls: Calls) -> None:
    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        return await calls.generate(request, partial(translate, MessagesRequest, MessagesFormat))

    @app.post("/v1/messages/count_tokens")
    async def count_messages_tokens(request: Request) -> Response:
        count = await calls.prepare(request, partial(count_tokens, MessagesRequest))
        return json_response({"input_tokens": count})
