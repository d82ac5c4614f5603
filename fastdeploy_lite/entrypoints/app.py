"""Puts the routes of every API into one application."""

from functools import cache, partial

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match

from fastdeploy_lite.entrypoints.completions.routes import add_completions_routes
from fastdeploy_lite.entrypoints.dialects.anthropic.routes import add_anthropic_routes
from fastdeploy_lite.entrypoints.dialects.responses.routes import add_responses_routes
from fastdeploy_lite.entrypoints.openapi import openapi_document
from fastdeploy_lite.entrypoints.playground.routes import add_playground_routes
from fastdeploy_lite.entrypoints.serving.answer_now import add_answer_now_route
from fastdeploy_lite.entrypoints.serving.calls import Calls
from fastdeploy_lite.entrypoints.serving.encoding import json_response
from fastdeploy_lite.entrypoints.serving.error_shapes import error_response
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.entrypoints.serving.status import add_status_routes
from fastdeploy_lite.errors import RequestError


def build_app(calls: Calls, options: ServerOptions) -> FastAPI:
    app = FastAPI(openapi_url=None)
    add_completions_routes(app, calls)
    add_responses_routes(app, calls, options)
    add_anthropic_routes(app, calls)
    add_answer_now_route(app, calls.engine)
    add_status_routes(app, calls)
    add_playground_routes(app)
    document = cache(partial(openapi_document, app))
    app.add_route("/openapi.json", lambda _: json_response(document()))
    for kind in (RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)
    return app


async def _report(request: Request, error: Exception) -> Response:
    headers = {}
    if isinstance(error, HTTPException):
        if error.status_code == 405:  # Starlette names only the methods of the first route with this path
            routes = (route for route in request.app.routes if route.matches(request.scope)[0] != Match.NONE)
            headers["allow"] = ", ".join(sorted({method for route in routes for method in route.methods}))
        error = RequestError(
            f"{error.detail}: {request.method} {request.url.path[:200]}", status=error.status_code
        )
    elif isinstance(error, ClientDisconnect):
        error = RequestError("The client left before its request was complete.")
    elif not isinstance(error, RequestError):
        error = RequestError("The server failed on this request; its log has the details.", status=500)
    response = error_response(request.scope, error)
    response.headers.update(headers)
    return response
