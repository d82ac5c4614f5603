"""Steps the engine, and exchanges messages with the HTTP process."""

import time

import zmq

from fastdeploy_lite.engine.engine import Engine, Grammars
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.request import Request, TokenOutput

HEARTBEAT_MILLISECONDS = 1000
COMPILING_MILLISECONDS = 5


class EngineLoop:
    def __init__(self, engine: Engine, socket: zmq.Socket[bytes], *, overlap: bool) -> None:
        """With `overlap`, a step's messages are exchanged while the device computes the next step."""
        self._engine = engine
        self._socket = socket
        self._overlap = overlap
        self._unsent: list[TokenOutput] = []
        self._reported, self._reported_at = b"", 0.0
        self._compiling: dict[int, tuple[list[Request], Grammars]] = {}  # by the first request's id
        self._hurried: set[int] = set()  # told to answer now, and perhaps still compiling

    def turn(self) -> None:
        if self._overlap and self._engine.busy:
            self._unsent = self._engine.step(meanwhile=self._exchange)
        else:
            self._exchange()
            self._unsent = self._engine.step()

    def _exchange(self) -> None:
        stats = self._engine.stats()
        report = messages.encode(messages.Stepped(self._unsent, stats))
        stats.admitted.clear()
        now = time.monotonic()
        if (
            self._unsent
            or report != self._reported
            or now > self._reported_at + HEARTBEAT_MILLISECONDS / 2000
        ):
            self._socket.send(report)
            self._reported, self._reported_at = report, now
        patience = (
            0 if self._engine.busy else COMPILING_MILLISECONDS if self._compiling else HEARTBEAT_MILLISECONDS
        )
        while self._socket.poll(patience):
            patience = 0
            match messages.to_engine.decode(self._socket.recv()):
                case messages.Add() as added:
                    requests = added.whole_requests()
                    self._compiling[requests[0].id] = requests, self._engine.prepare(requests[0])
                case messages.Abort(request_ids):
                    for request_id in request_ids:
                        if compiling := self._compiling.pop(request_id, None):
                            self._withdraw(*compiling)
                        self._engine.abort(request_id)
                case messages.AnswerNow(request_ids):
                    self._hurried.update(request_ids)
        for first_id, (requests, grammars) in list(self._compiling.items()):
            if all(each.future.done() for each in grammars if each):
                del self._compiling[first_id]
                self._socket.send(messages.encode(self._admit(requests, grammars)))
        if self._hurried:
            for request_id in self._hurried:
                self._engine.answer_now(request_id)
            self._hurried &= {request.id for requests, _ in self._compiling.values() for request in requests}

    def _withdraw(self, requests: list[Request], grammars: Grammars) -> None:
        """Grammars that nobody waits for would hold up the next request's."""
        self._engine.resource_manager.hand_over.decline(requests[-1])
        for compilation in filter(None, grammars):
            if not any(compilation in wanted for _, wanted in self._compiling.values()):
                compilation.abandon()

    def _admit(self, requests: list[Request], grammars: Grammars) -> messages.Verdict:
        try:
            for request in requests:
                self._engine.add(request, grammars)
        except RequestError as error:
            self._engine.resource_manager.hand_over.decline(requests[-1])
            return messages.Verdict(requests[0].id, str(error), error.param, error.status)
        return messages.Verdict(requests[0].id)
