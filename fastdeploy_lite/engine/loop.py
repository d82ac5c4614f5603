"""Steps the engine, and exchanges messages with the HTTP process."""

import zmq

from fastdeploy_lite.engine.engine import Engine
from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.request import TokenOutput

HEARTBEAT_MILLISECONDS = 1000


class EngineLoop:
    def __init__(self, engine: Engine, socket: zmq.Socket[bytes], *, overlap: bool) -> None:
        """With `overlap`, a step's messages are exchanged while the device computes the next step."""
        self._engine = engine
        self._socket = socket
        self._overlap = overlap
        self._unsent: list[TokenOutput] = []

    def turn(self) -> None:
        if self._overlap and self._engine.busy:
            self._unsent = self._engine.step(meanwhile=self._exchange)
        else:
            self._exchange()
            self._unsent = self._engine.step()

    def _exchange(self) -> None:
        self._socket.send(
            messages.encode(messages.Stepped(self._unsent, self._engine.resource_manager.stats()))
        )
        patience = 0 if self._engine.busy else HEARTBEAT_MILLISECONDS
        while self._socket.poll(patience):
            patience = 0
            match messages.to_engine.decode(self._socket.recv()):
                case messages.Add(requests):
                    for request in requests:
                        self._engine.add(request)
                case messages.Abort(request_ids):
                    for request_id in request_ids:
                        self._engine.abort(request_id)
