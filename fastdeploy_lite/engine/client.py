"""The HTTP process's handle on the engine process."""

import asyncio
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import zmq.asyncio

from fastdeploy_lite.child_process import module_command
from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, StartupError
from fastdeploy_lite.inter_communicator import messages
from fastdeploy_lite.inter_communicator.sockets import new_address, open_pair
from fastdeploy_lite.request import EngineLimits, EngineStats, Request, Tile, TokenOutput, Vocabulary

LEAST_PATIENCE_SECONDS = 10
# By default glibc hands each transfer's buffers back to the kernel, and faulting them in halves its speed.
MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(2**24), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


class Inbox(asyncio.Queue[TokenOutput | RequestError | None]):
    """What the engine says about one API call. None means that it is accepted."""

    def __init__(self, names: Collection[str], tiles: list[Tile]) -> None:
        super().__init__()
        self.names = names
        self.tiles = tiles
        self.admitted: dict[int, float] = {}  # when each request was first computed


class EngineClient:
    def __init__(self, log_level: str = "info") -> None:
        self._socket = open_pair(zmq.asyncio.Context())
        address = new_address()
        self._socket.bind(address)
        self._process = subprocess.Popen(
            [*module_command("fastdeploy_lite.engine.process"), address, log_level],
            stdin=subprocess.PIPE,
            env=MALLOC_SETTINGS | os.environ,
        )
        self._inboxes: dict[int, Inbox] = {}
        self._refusal: RequestError | None = None
        self._heard_at = time.monotonic()

    @property
    def healthy(self) -> bool:
        tiles = (tile for inbox in set(self._inboxes.values()) for tile in inbox.tiles)
        patience = max(LEAST_PATIENCE_SECONDS, 2 * self.limits.slowest_step_seconds(tiles))
        return self._process.returncode is None and time.monotonic() - self._heard_at < patience

    async def start(self, config: Config, folder: Path, vocabulary: Vocabulary, host: str) -> EngineLimits:
        self.role = config.splitwise_role
        self._exited = asyncio.create_task(asyncio.to_thread(self._process.wait))
        self._send(messages.Start(config, os.fsencode(folder), vocabulary, host))
        reply = asyncio.ensure_future(self._socket.recv())
        await asyncio.wait([reply, self._exited], return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise StartupError(f"The engine {self._fate()} while loading the model.")
        message = messages.from_engine.decode(reply.result())
        if isinstance(message, messages.Failed):
            raise StartupError(message.reason)
        assert isinstance(message, messages.Ready)
        self._heard_at = time.monotonic()
        self.limits = message.limits
        return message.limits

    async def run(self, on_stats: Callable[[EngineStats], None]) -> str:
        """Delivers outputs until the engine exits; then fails the open requests and says what happened."""
        delivery = asyncio.create_task(self._deliver(on_stats))
        try:
            await asyncio.shield(self._exited)
        finally:
            delivery.cancel()
        self.refuse_all(self._death())
        return str(self._death())

    def refuse_all(self, error: RequestError) -> None:
        """Fails the open requests, and any that come later."""
        self._refusal = error
        for inbox in set(self._inboxes.values()):
            inbox.put_nowait(error)

    def submit(self, requests: list[Request], names: Collection[str] = ()) -> Inbox:
        """`answer_now` finds them by `names`. The caller must `release` every request, finished or not."""
        if self._refusal:
            raise self._refusal
        inbox = Inbox(names, requests[0].tiles)
        self._inboxes.update((request.id, inbox) for request in requests)
        self._send(messages.Add.of(requests))
        return inbox

    def answer_now(self, name: str) -> bool:
        """Ends the thinking of every unfinished request with this name, and says whether there was one."""
        request_ids = [request_id for request_id, inbox in self._inboxes.items() if name in inbox.names]
        if request_ids:
            self._send(messages.AnswerNow(request_ids))
        return bool(request_ids)

    def release(self, request_ids: Iterable[int]) -> None:
        if unfinished := [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]:
            self._send(messages.Abort(unfinished))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close(linger=0)

    async def _deliver(self, on_stats: Callable[[EngineStats], None]) -> None:
        while True:
            step = messages.from_engine.decode(await self._socket.recv())
            if isinstance(step, messages.Verdict):
                if inbox := self._inboxes.get(step.first_request_id):
                    inbox.put_nowait(
                        RequestError(step.refusal, step.param, status=step.status) if step.refusal else None
                    )
                continue
            assert isinstance(step, messages.Stepped)
            self._heard_at = time.monotonic()
            on_stats(step.stats)
            for request_id, when in step.stats.admitted.items():
                if inbox := self._inboxes.get(request_id):
                    inbox.admitted.setdefault(request_id, when)
            for output in step.outputs:
                if inbox := self._inboxes.get(output.request_id):
                    inbox.put_nowait(output)
                    if output.finish:
                        del self._inboxes[output.request_id]

    def _send(self, message: messages.ToEngine) -> None:
        self._socket.send(messages.encode(message))

    def _fate(self) -> str:
        code = self._process.returncode
        if code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory,"
        if code == -signal.SIGBUS:
            return "lost a file that it was reading, perhaps because the weights were overwritten,"
        return f"exited with status {code}"

    def _death(self) -> RequestError:
        return RequestError(f"The engine {self._fate()} and the server is stopping.", status=500)
