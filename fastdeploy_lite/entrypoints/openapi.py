"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot tell what those are."""

from typing import Literal

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict
from pydantic.json_schema import models_json_schema

from fastdeploy_lite.entrypoints.completions import protocol
from fastdeploy_lite.entrypoints.completions.constraints import ConstraintFields
from fastdeploy_lite.entrypoints.dialects.anthropic.request import MessagesRequest
from fastdeploy_lite.entrypoints.dialects.responses.request import ResponsesRequest
from fastdeploy_lite.entrypoints.serving.encoding import Json
from fastdeploy_lite.entrypoints.serving.error_shapes import ANTHROPIC_ROOT
from fastdeploy_lite.entrypoints.serving.guard import OPEN_PATHS

SCHEMAS = "#/components/schemas/{model}"
SECURITY = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class ErrorDetail(_Closed):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(_Closed):
    error: ErrorDetail


class AnthropicErrorDetail(_Closed):
    type: str
    message: str


class AnthropicError(_Closed):
    type: Literal["error"]
    error: AnthropicErrorDetail


class ChatRequest(protocol.ChatRequest, ConstraintFields):
    pass


class CompletionRequest(protocol.CompletionRequest, ConstraintFields):
    pass


GENERATING: dict[str, type[BaseModel]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/responses": ResponsesRequest,
    "/v1/messages": MessagesRequest,
}
BODIES: dict[str, type[BaseModel]] = {
    **GENERATING,
    "/v1/responses/input_tokens": ResponsesRequest,
    "/v1/messages/count_tokens": MessagesRequest,
    "/tokenize": protocol.TokenizeRequest,
    "/detokenize": protocol.DetokenizeRequest,
}


def _json(model: type[BaseModel]) -> Json:
    return {"application/json": {"schema": {"$ref": SCHEMAS.format(model=model.__name__)}}}


def _responses(path: str, success: Json) -> Json:
    if path in GENERATING:
        success["content"]["text/event-stream"] = {}
    error = _json(AnthropicError if path.startswith(ANTHROPIC_ROOT) else Error)
    return {
        "200": success,
        "4XX": {"description": "The request is refused. The message says what to change.", "content": error},
        "5XX": {"description": "The server failed, or its engine is not making progress.", "content": error},
    }


def openapi_document(app: FastAPI) -> Json:
    document = get_openapi(title="fastdeploy_lite", version="1", routes=app.routes)
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"] = _responses(path, operation["responses"]["200"])
            if path in BODIES:
                operation["requestBody"] = {"required": True, "content": _json(BODIES[path])}
            if path not in OPEN_PATHS:
                # The empty one is for a server without --api-key.
                operation["security"] = [*({name: []} for name in SECURITY), {}]
    models: list[type[BaseModel]] = [*BODIES.values(), Error, AnthropicError]
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=SCHEMAS)
    return document | {"components": {"schemas": schemas["$defs"], "securitySchemes": SECURITY}}
