"""An error in the shape, and with the field names, of the dialect that the request came in."""

import re

from starlette.responses import Response
from starlette.types import Scope

from fastdeploy_lite.entrypoints.serving.accounting import FAILURE
from fastdeploy_lite.entrypoints.serving.encoding import Json, json_response
from fastdeploy_lite.errors import RequestError, TooLongError

ANTHROPIC_ROOT = "/v1/messages"
RESPONSES_ROOT = "/v1/responses"
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
ANTHROPIC_TYPES = ERROR_TYPES | {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
# What each dialect calls the fields of the chat request that it is translated to.
ANTHROPIC_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
RESPONSES_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}


def _renamed(error: RequestError, names: dict[str, str]) -> RequestError:
    field = (error.param or "").partition(".")[0]
    if field not in names:
        return error
    # Without the rest of the path, whose indexes are those of the translation.
    message = re.sub(rf"^{field}[\w.]*", names[field], str(error))
    return RequestError(message, names[field], status=error.status, code=error.code)


def error_body(error: RequestError) -> Json:
    kind = ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    message = str(_renamed(error, ANTHROPIC_NAMES))
    if isinstance(error, TooLongError):
        # Anthropic's clients look for these words, and read the two numbers.
        message = (
            f"prompt is too long: {error.size} tokens > {error.max_model_len - 1} maximum. {error.advice}"
        )
    return {"type": "error", "error": {"type": kind, "message": message}}


def responses_error(error: RequestError) -> Json:
    names = {"prompt": "input"} if isinstance(error, TooLongError) else RESPONSES_NAMES
    return error_body(_renamed(error, names))


def _error_for(path: str, error: RequestError) -> Json:
    if path.startswith(ANTHROPIC_ROOT):
        return anthropic_error(error)
    return responses_error(error) if path.startswith(RESPONSES_ROOT) else error_body(error)


def error_response(scope: Scope, error: RequestError) -> Response:
    scope[FAILURE] = error
    response = json_response(_error_for(scope["path"], error), error.status)
    response.headers.update(ERROR_HEADERS.get(error.status, {}))
    return response
