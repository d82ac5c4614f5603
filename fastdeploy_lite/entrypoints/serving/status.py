"""The routes that describe the server: its model, its health and its metrics."""

import time

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import Json, json_response
from fastdeploy_lite.errors import RequestError


def add_status_routes(app: FastAPI, calls: Calls) -> None:
    card: Json = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "fastdeploy_lite",
        "max_model_len": calls.processor.max_model_len,
        "supports_reasoning": calls.processor.can_reason,
    }

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [{"id": name, **card} for name in calls.model_names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        calls.check_model(name)
        return json_response({"id": name if name in calls.model_names else calls.model_name, **card})

    @app.get("/health", response_class=Response)
    @app.post("/ping", response_class=Response)
    @app.get("/ping", response_class=Response)
    async def health() -> Response:
        if not calls.engine.healthy:
            raise RequestError("The engine is not making progress.", status=503)
        return Response()

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        return Response(generate_latest(calls.metrics.registry), media_type=CONTENT_TYPE_LATEST)
