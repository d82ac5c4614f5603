"""The routes of OpenAI's chat and text completions, and those that show their tokens."""

from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.completions import prepare
from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response


def add_completions_routes(app: FastAPI, calls: Calls) -> None:
    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await calls.generate(request, prepare.chat_completion)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await calls.generate(request, prepare.completion)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tokens = await calls.prepare(request, prepare.tokenize)
        return json_response(
            {"count": len(tokens), "max_model_len": calls.processor.max_model_len, "tokens": tokens}
        )

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return json_response({"prompt": await calls.prepare(request, prepare.detokenize)})
