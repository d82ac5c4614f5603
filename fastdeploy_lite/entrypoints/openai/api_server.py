"""The server: `python -m fastdeploy_lite.entrypoints.openai.api_server`."""

import asyncio
import gc
import json
import shlex
import socket
import sys
from contextlib import closing

import uvicorn

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.launch import launch, start_calls
from fastdeploy_lite.entrypoints.serving.connection import Connection
from fastdeploy_lite.entrypoints.serving.draining import DrainingServer
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.errors import startup_step
from fastdeploy_lite.metrics.logs import flush_log

BACKLOG = 4096
MAX_HEAD_BYTES = 2**16


def bind(options: ServerOptions, port: int) -> socket.socket:
    """Before the model loads, so that a busy port fails at once."""
    host = options.host
    with startup_step(f"Cannot listen on {host} port {port}"):
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit these. The kernel drops one whose client has vanished or has stopped reading.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, options.client_timeout)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * options.client_timeout)
        listener.bind(address)
        return listener


def announce(listener: socket.socket, options: ServerOptions, can_reason: bool) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 200}
    if can_reason:
        body["reasoning_max_tokens"] = 64
    key = ' -H "Authorization: Bearer $FD_API_KEY"' if options.api_key else ""
    request = f"curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json'"
    flush_log()
    print(f"Ready at {url}\nTry:\n  {request} \\\n    -d {shlex.quote(json.dumps(body))}", flush=True)


async def serve(
    options: ServerOptions, config: Config, listeners: list[socket.socket], engine: EngineClient
) -> str | None:
    """Returns why the server stopped, unless it was asked to."""
    host = listeners[0].getsockname()[0]
    calls = await start_calls(options, config, engine, host)
    # These import transformers too.
    from fastdeploy_lite.entrypoints.app import build_app
    from fastdeploy_lite.entrypoints.serving.accounting import Accounting
    from fastdeploy_lite.entrypoints.serving.browsers import Browsers, is_loopback
    from fastdeploy_lite.entrypoints.serving.guard import Guard
    from fastdeploy_lite.entrypoints.serving.root_path import without_root_path

    metrics_port = listeners[1].getsockname()[1] if listeners[1:] else None
    app = build_app(calls, options)
    guarded = Browsers(Guard(app, options, metrics_port), options, on_loopback=is_loopback(host))
    settings = uvicorn.Config(
        without_root_path(Accounting(guarded, calls.metrics), options.root_path),
        http=Connection,
        h11_max_incomplete_event_size=MAX_HEAD_BYTES,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        backlog=BACKLOG,
        timeout_keep_alive=options.client_timeout,
    )
    server = DrainingServer(settings, engine, options.drain_seconds)
    for listener in listeners:
        with startup_step(f"Cannot listen on port {listener.getsockname()[1]}"):
            listener.listen(BACKLOG)
    engine_run = asyncio.create_task(engine.run(calls.metrics.observe_step))
    engine_run.add_done_callback(lambda _: server.stop_now())
    gc.freeze()
    announce(listeners[0], options, calls.can_reason)
    await server.serve(listeners)
    return engine_run.result() if engine_run.done() else None


async def run(options: ServerOptions, config: Config) -> str | None:
    listeners = [bind(options, options.port)]
    if options.metrics_port is not None and (options.metrics_port != options.port or not options.port):
        listeners.append(bind(options, options.metrics_port))
    with closing(EngineClient(options.log_level)) as engine:
        return await serve(options, config, listeners, engine)


def main() -> None:
    launch(run, sys.argv[1:])


if __name__ == "__main__":
    main()
