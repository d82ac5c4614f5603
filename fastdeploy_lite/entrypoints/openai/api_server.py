"""The server: `python -m fastdeploy_lite.entrypoints.openai.api_server`."""

import asyncio
import gc
import json
import os
import resource
import shlex
import signal
import socket
import sys
import time
from contextlib import closing

import uvicorn
import uvloop

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.serving.connection import Connection
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions, parse_flags
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.metrics.logs import log_to_stderr
from fastdeploy_lite.metrics.metrics import Metrics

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
    print(f"Ready at {url}\nTry:\n  {request} \\\n    -d {shlex.quote(json.dumps(body))}", flush=True)


async def serve(
    options: ServerOptions, config: Config, listeners: list[socket.socket], engine: EngineClient
) -> str | None:
    """Returns why the server stopped, unless it was asked to."""
    # transformers takes a second to import, which overlaps the engine's import of Paddle.
    from fastdeploy_lite.entrypoints.app import build_app
    from fastdeploy_lite.entrypoints.serving.browsers import Browsers, is_loopback
    from fastdeploy_lite.entrypoints.serving.calls import Calls
    from fastdeploy_lite.entrypoints.serving.guard import Guard
    from fastdeploy_lite.entrypoints.serving.hand_over import HandOver
    from fastdeploy_lite.input.processor import InputProcessor
    from fastdeploy_lite.input.served_model import ServedModel

    model = ServedModel(config)
    limits = await engine.start(config, model.folder, model.vocabulary, listeners[0].getsockname()[0])
    metrics = Metrics()
    processor = InputProcessor(model, config, limits.max_model_len)
    calls = Calls(
        options.served_model_name or config.model,
        model.tokenizer,
        processor,
        engine,
        metrics,
        HandOver(config, limits.transfer_port),
        takes_any_name=not options.served_model_name,
    )
    metrics_port = listeners[1].getsockname()[1] if listeners[1:] else None
    guarded = Guard(build_app(calls), options, metrics_port)
    server = uvicorn.Server(
        uvicorn.Config(
            Browsers(guarded, options, on_loopback=is_loopback(listeners[0].getsockname()[0])),
            http=Connection,
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
            log_level="error",
            lifespan="off",
            ws="none",
            backlog=BACKLOG,
            timeout_keep_alive=options.client_timeout,
        )
    )
    for listener in listeners:
        with startup_step(f"Cannot listen on port {listener.getsockname()[1]}"):
            listener.listen(BACKLOG)

    def stop(*_: object) -> None:
        server.should_exit = True

    # uvicorn raises the signal again once it has drained, which would otherwise end us with a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    engine_run = asyncio.create_task(engine.run(metrics.observe_step))
    engine_run.add_done_callback(stop)
    gc.freeze()
    announce(listeners[0], options, model.vocabulary.markers is not None)
    await server.serve(listeners)
    return engine_run.result() if engine_run.done() else None


async def run(options: ServerOptions, config: Config) -> str | None:
    listeners = [bind(options, options.port)]
    if options.metrics_port is not None and (options.metrics_port != options.port or not options.port):
        listeners.append(bind(options, options.metrics_port))
    with closing(EngineClient()) as engine:
        return await serve(options, config, listeners, engine)


def main() -> None:
    # transformers otherwise warns that torch is missing, and its tokenizer threads take the kernels' cores.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Templates print the date, and nodes in different time zones must render one prompt.
    os.environ["TZ"] = "UTC"
    time.tzset()
    # The usual limit of 1,024 open files would refuse connections, those to /health among them.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    log_to_stderr()
    try:
        sys.exit(uvloop.run(run(*parse_flags(sys.argv[1:]))))
    except StartupError as error:
        sys.exit(f"Cannot start: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
