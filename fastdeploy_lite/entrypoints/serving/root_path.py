"""Serves every route under a proxy's path as well as without it, since only some proxies take it off."""

from starlette.types import ASGIApp, Receive, Scope, Send


def without_root_path(app: ASGIApp, root_path: str) -> ASGIApp:
    root = root_path.rstrip("/")

    async def stripped(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith(f"{root}/"):
            scope["path"] = scope["path"].removeprefix(root)
        await app(scope, receive, send)

    return stripped if root else app
