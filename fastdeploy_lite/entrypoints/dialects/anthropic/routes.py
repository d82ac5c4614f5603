"""The routes of Anthropic's Messages API."""

from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.completions.prepare import parse
from fastdeploy_lite.entrypoints.dialects.anthropic.format import MessagesFormat
from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from fastdeploy_lite.entrypoints.dialects.prepare import count_tokens, translate
from fastdeploy_lite.entrypoints.serving.calls import Call, Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response


def _translate(calls: Calls, body: bytes) -> Call:
    return translate(calls, parse(calls, MessagesRequest, body), MessagesFormat)


def _count_tokens(calls: Calls, body: bytes) -> int:
    return count_tokens(calls, parse(calls, MessagesRequest, body))


def add_anthropic_routes(app: FastAPI, calls: Calls) -> None:
    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        return await calls.generate(request, _translate)

    @app.post("/v1/messages/count_tokens")
    async def count_messages_tokens(request: Request) -> Response:
        count = await calls.prepare(request, _count_tokens)
        return json_response({"input_tokens": count})
