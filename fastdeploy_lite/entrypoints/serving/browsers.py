"""Lets local web pages call the server, and keeps other pages from using it."""

from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fastdeploy_lite.entrypoints.serving.error_shapes import error_response
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.entrypoints.serving.guard import OPEN_PATHS
from fastdeploy_lite.errors import RequestError

# No one on the internet can point a name that ends so at this machine.
PRIVATE_ENDINGS = (".localhost", ".local", ".internal")


def _name_in(address: str) -> str:
    """The host of an origin or of a Host header."""
    try:
        return urlsplit(address if "//" in address else f"//{address}").hostname or "?."
    except ValueError:
        return "?."


def is_loopback(name: str) -> bool:
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return f".{name}".endswith(".localhost")


def _is_private(name: str) -> bool:
    is_address = ":" in name or name.replace(".", "").isdigit()
    return is_address or "." not in name or name.endswith(PRIVATE_ENDINGS)


class Browsers:
    """A page elsewhere shows itself by its Origin or, if its own name now leads here, by the Host."""

    def __init__(self, app: ASGIApp, options: ServerOptions, *, on_loopback: bool) -> None:
        self._app = app
        # Only the origins that are allowed get this far.
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=True,
            allow_private_network=True,
            expose_headers=["retry-after", "x-request-id"],
        )
        self._origins = {origin.lower().rstrip("/") for origin in options.allowed_origins}
        self._hosts = {
            name if name == "*" else _name_in(name) for name in (*options.allowed_hosts, options.host)
        }
        self._has_key = bool(options.api_key)
        self._checks_every_host = bool(options.allowed_hosts) or (on_loopback and not self._has_key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "localhost").lower(), headers.get("origin", "").lower()
        is_own_page = bool(origin) and origin.partition("://")[2] == host
        may_call = is_own_page or is_loopback(_name_in(origin)) or bool(self._origins & {origin, "*"})
        refusal = ""
        if (self._checks_every_host or (is_own_page and not self._has_key)) and not self._knows(host):
            refusal = f"The host name {_name_in(host)[:200]!r} is not allowed. Add it to --allowed-hosts."
        elif origin and not may_call and (scope["method"] == "OPTIONS" or not self._has_key):
            refusal = f"Pages at {origin[:200]!r} may not call this server. Add them to --allowed-origins."
        if refusal and scope["path"] not in OPEN_PATHS:
            return await error_response(scope, RequestError(refusal, status=403))(scope, receive, send)
        return await (self._with_cors if origin and may_call and not refusal else self._app)(
            scope, receive, send
        )

    def _knows(self, host: str) -> bool:
        name = _name_in(host)
        return _is_private(name) or bool(self._hosts & {name, "*"})
