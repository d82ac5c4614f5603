"""The decode node's side: fills reserved blocks from a prefill node, beside the step loop."""

import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zmq

from fastdeploy_lite.request import Ticket
from fastdeploy_lite.splitwise.protocol import Ask, Blocks, BlockStore, Signer, chunk_blocks, endpoint

THREADS = 8
CHUNKS_IN_FLIGHT = 4
PATIENCE_MILLISECONDS = 3000
RENEW_SECONDS = 0.5
NO_BLOCK = bytes(32)


class Pull:
    """However it ends, the first `count` blocks are whole, and the rest are for the node to compute."""

    def __init__(self, ticket: Ticket, hashes: list[bytes], blocks: list[int]) -> None:
        self.ticket, self.hashes, self.blocks = ticket, hashes, blocks
        self.count = 0
        self.seconds = 0.0
        self.done = not hashes
        self.writing = threading.Lock()

    def cancel(self) -> None:
        """Once this returns, the blocks are not written again."""
        with self.writing:
            self.done = True


class Puller:
    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._signer = Signer()
        self._threads = ThreadPoolExecutor(THREADS, "pull")
        self._renewed_at = 0.0
        self._renewer = ThreadPoolExecutor(1, "renew")

    def start(self, ticket: Ticket, hashes: list[bytes], blocks: list[int], *, release: bool) -> Pull:
        """With `release`, the lease is given up afterwards."""
        pull = Pull(ticket, hashes, blocks)
        if hashes or release:
            self._threads.submit(self._run, pull, release)
        return pull

    def renew(self, tickets: Callable[[], Iterable[Ticket | None]]) -> None:
        """Keeps the leases of requests that are still queued. Asking for any block does that."""
        if (now := time.monotonic()) < self._renewed_at + RENEW_SECONDS:
            return
        self._renewed_at, by_node = now, defaultdict(list)
        for ticket in filter(None, tickets()):
            by_node[ticket.host, ticket.port].append(ticket)
        for own in by_node.values():
            self._renewer.submit(self._renew, own)

    def _renew(self, tickets: list[Ticket]) -> None:
        with self._connect(tickets[0]) as socket:
            for ticket in tickets:
                self._ask(socket, ticket, [NO_BLOCK])

    def _connect(self, ticket: Ticket) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.ipv6, socket.linger, socket.sndhwm = ":" in ticket.host, PATIENCE_MILLISECONDS, 0
        socket.maxmsgsize = max(chunk_blocks(self._store) * self._store.block_bytes, 2**10)
        socket.connect(endpoint(ticket.host, ticket.port))
        return socket

    def _run(self, pull: Pull, release: bool) -> None:
        started = time.perf_counter()
        try:
            with self._connect(pull.ticket) as socket:
                self._fetch(socket, pull)
                pull.seconds = time.perf_counter() - started
                pull.cancel()
                if release:
                    self._ask(socket, pull.ticket, [])
        finally:
            pull.cancel()

    def _ask(self, socket: zmq.Socket[bytes], ticket: Ticket, hashes: list[bytes]) -> bytes:
        nonce = secrets.token_bytes(16)
        socket.send(self._signer.seal(Ask(ticket.lease, self._store.cache_kind, nonce, hashes)))
        return nonce

    def _fetch(self, socket: zmq.Socket[bytes], pull: Pull) -> None:
        size, asked = chunk_blocks(self._store), 0
        nonces: deque[bytes] = deque()
        while pull.count < len(pull.hashes) and not pull.done:
            while asked < len(pull.hashes) and len(nonces) < CHUNKS_IN_FLIGHT:
                nonces.append(self._ask(socket, pull.ticket, pull.hashes[asked : asked + size]))
                asked += size
            if not socket.poll(PATIENCE_MILLISECONDS):
                return
            frames = socket.recv_multipart(copy=False)
            header, data = (
                self._signer.open(frames[0].bytes, Blocks),
                np.frombuffer(frames[-1].buffer, np.uint8),
            )
            wanted = pull.blocks[pull.count : pull.count + size]
            if (
                not header
                or header.nonce != nonces.popleft()
                or len(data) != header.count * self._store.block_bytes
            ):
                return
            with pull.writing:
                if not pull.done:
                    self._store.copy_blocks(wanted[: header.count], data, to_device=True)
                    pull.count += header.count
            if header.count < len(wanted):
                return
