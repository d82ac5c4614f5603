"""The playground's routes: the page, and the one that renders its answers."""

import msgspec
from fastapi import FastAPI, Request, Response

from fastdeploy_lite.entrypoints.playground.page import PLAYGROUND_PATH, playground
from fastdeploy_lite.entrypoints.playground.renderer import Renderer
from fastdeploy_lite.errors import RequestError

MAX_BODY_BYTES = 2**17
MAX_OPEN_CALLS = 16


class _Body(msgspec.Struct):
    text: str


async def _text_of(request: Request) -> str:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise RequestError(f"Only {MAX_BODY_BYTES >> 10} KiB can be rendered. Send less.", status=413)
    try:
        return msgspec.json.decode(body, type=_Body).text
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise RequestError('The body must be {"text": "…"}.', "text") from None


def add_playground_routes(app: FastAPI) -> None:
    renderer, open_calls = Renderer(), 0
    app.get(PLAYGROUND_PATH, include_in_schema=False)(playground)

    @app.post("/playground/render", include_in_schema=False)
    async def render(request: Request) -> Response:
        nonlocal open_calls
        if open_calls >= MAX_OPEN_CALLS:
            raise RequestError("Too many texts wait to be rendered. Try again later.", status=429)
        open_calls += 1
        try:
            html = await renderer.render(await _text_of(request))
        finally:
            open_calls -= 1
        return Response(msgspec.json.encode({"html": html}), media_type="application/json")
