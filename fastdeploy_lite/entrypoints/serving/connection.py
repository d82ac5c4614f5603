"""An HTTP connection that does not wait for ever for a request's headers."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol, RequestResponseCycle


# Not httptools, which limits no header, and drops the body if a client offers HTTP/2, as Java's does.
class Connection(H11Protocol):
    """uvicorn's own timer starts only after a reply, and any byte stops it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._headers_due.cancel()
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._headers_due.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        self._headers_due = self.loop.call_later(self.timeout_keep_alive, self._close_if_still_at, self.cycle)

    def _close_if_still_at(self, last_request: RequestResponseCycle | None) -> None:
        if self.cycle is last_request:
            self.transport.close()
