"""What the server and the batch runner do alike to start."""

import os
import resource
import sys
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import uvloop

from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.entrypoints.serving.command_line import parse_flags
from fastdeploy_lite.entrypoints.serving.flags import ServerOptions
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.metrics.logs import flush_log, log_to_stderr
from fastdeploy_lite.metrics.metrics import Metrics
from fastdeploy_lite.metrics.tracing import start_tracing

if TYPE_CHECKING:
    from fastdeploy_lite.entrypoints.serving.calls import Calls


async def start_calls(options: ServerOptions, config: Config, engine: EngineClient, host: str) -> "Calls":
    # transformers takes a second to import, which overlaps the engine's import of Paddle.
    from fastdeploy_lite.entrypoints.serving.calls import Calls
    from fastdeploy_lite.entrypoints.serving.hand_over import HandOver
    from fastdeploy_lite.input.processor import InputProcessor
    from fastdeploy_lite.input.served_model import ServedModel

    tracer = start_tracing(options.otlp_traces_endpoint)
    model = ServedModel(config)
    limits = await engine.start(config, model.folder, model.vocabulary, host)
    return Calls(
        options.served_model_name or (config.model,),
        model.tokenizer,
        InputProcessor(model, config, limits.max_model_len),
        engine,
        Metrics(config, limits),
        tracer,
        HandOver(config, limits.transfer_port),
        takes_any_name=not options.served_model_name,
        can_reason=model.vocabulary.markers is not None,
    )


def launch(
    run: Callable[[ServerOptions, Config], Coroutine[Any, Any, str | None]], flags: Sequence[str]
) -> NoReturn:
    """`run` returns why it failed, if it did."""
    # transformers otherwise warns that torch is missing, and its tokenizer threads take the kernels' cores.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Templates print the date, and nodes in different time zones must render one prompt.
    os.environ["TZ"] = "UTC"
    time.tzset()
    # The usual limit of 1,024 open files would refuse connections, those to /health among them.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        options, config = parse_flags(flags)
        log_to_stderr(options.log_level)
        sys.exit(uvloop.run(run(options, config)))
    except StartupError as error:
        sys.exit(f"Cannot start: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        flush_log()
