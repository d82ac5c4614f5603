"""A server that stops within a limit, and tells the requests that it could not finish."""

import asyncio
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from fastdeploy_lite.engine.client import EngineClient
from fastdeploy_lite.errors import RequestError

logger = logging.getLogger(__name__)

LAST_WORDS_SECONDS = 2  # for clients to read their errors


class DrainingServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: EngineClient, drain_seconds: float) -> None:
        super().__init__(config)
        self._engine = engine
        self._drain_seconds = drain_seconds
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._on_signal)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own handlers cancel requests without a word, and then raise the signal again."""
        yield

    def stop_now(self) -> None:
        self.should_exit = True
        self._loop.call_later(LAST_WORDS_SECONDS, self._hang_up)

    def _on_signal(self) -> None:
        if self.should_exit:
            self._end_requests()
        else:
            logger.info("Stopping. Open requests have %g s; signal again to end them.", self._drain_seconds)
            self.should_exit = True
            self._loop.call_later(self._drain_seconds, self._end_requests)

    def _end_requests(self) -> None:
        message = "The server is stopping, and could not finish this request. Send it again."
        self._engine.refuse_all(RequestError(message, status=503, code="server_stopping"))
        self.stop_now()

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
