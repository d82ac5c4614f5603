"""The route that ends a running reply's thinking, whichever route the reply is from."""

from fastapi import FastAPI, Response

from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.serving.encoding import json_response
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.output.reply import SHOWN_ID_CHARACTERS


def add_answer_now_route(app: FastAPI, engine: EngineClient) -> None:
    @app.post("/v1/chat/completions/{id:path}/answer_now")
    async def answer_now(id: str) -> Response:
        """Ends the thinking of the running reply that has this id or X-Request-Id."""
        running = engine.answer_now(id)
        # The router passes a call on to a decode node only if the prefill node has answered it with 200.
        if not running and engine.role != "prefill":
            raise RequestError(
                f"No running request has the id {id[:SHOWN_ID_CHARACTERS]!r}. It may have finished.",
                "id",
                status=404,
                code="request_not_found",
            )
        return json_response({"id": id, "running": running})
