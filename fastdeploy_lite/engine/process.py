"""The engine process, which `EngineClient` starts with the address of its socket and the log's level."""

import gc
import os
import signal
import sys
from pathlib import Path

import zmq

from fastdeploy_lite.engine.engine import Engine
from fastdeploy_lite.engine.loop import EngineLoop
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.inter_communicator.lifeline import exit_with_parent
from fastdeploy_lite.inter_communicator.sockets import open_pair
from fastdeploy_lite.metrics.logs import flush_log, log_to_stderr
from fastdeploy_lite.model_executor.guided_decoding.readers.frames import load_xgrammar


def serve(socket: zmq.Socket[bytes]) -> None:
    # Paddle takes a second to import, which overlaps the parent's loading of the tokenizer.
    from fastdeploy_lite.worker.devices import start_runner

    # A signal to the whole group must let the parent drain. Paddle's import installs its own handlers.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    load_xgrammar(alone=True)  # later, this would hold up every stream
    start = messages.to_engine.decode(socket.recv())
    assert isinstance(start, messages.Start)
    with startup_step("The engine could not start"):
        runner = start_runner(start.config, Path(os.fsdecode(start.folder)), start.vocabulary)
        engine = Engine(runner, start.host)
    flush_log()
    socket.send(messages.encode(messages.Ready(engine.limits)))
    gc.freeze()
    loop = EngineLoop(engine, socket, overlap=runner.ASYNCHRONOUS)
    while True:
        loop.turn()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    watcher = exit_with_parent()
    log_to_stderr(sys.argv[2])
    socket = open_pair(zmq.Context())
    socket.connect(sys.argv[1])
    try:
        serve(socket)
    except StartupError as error:
        flush_log()
        socket.send(messages.encode(messages.Failed(str(error))))
        watcher.join()


if __name__ == "__main__":
    main()
