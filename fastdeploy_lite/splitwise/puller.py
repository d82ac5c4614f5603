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
from fastdeploy_lite.splitwise.protocol import (
    Ask,
    Blocks,
    BlockStore,
    Signer,
    SnapshotStore,
    chunk_blocks,
    endpoint,
)

THREADS = 8
CHUNKS_IN_FLIGHT = 4
PATIENCE_MILLISECONDS = 3000
RENEW_SECONDS = 0.5
NO_BLOCK = bytes(32)


class Pull:
    """However it ends, the first `count` blocks are whole, and the rest are for the node to compute."""

    def __init__(self, ticket: Ticket, blocks: dict[bytes, int], snapshot: int | None) -> None:
        self.ticket, self.blocks, self.snapshot = ticket, blocks, snapshot
        self.count = 0
        self.seconds = 0.0
        self.done = not blocks
        self.writing = threading.Lock()

    def cancel(self) -> None:
        """Once this returns, the blocks are not written again."""
        with self.writing:
            self.done = True


class Puller:
    def __init__(self, store: BlockStore, snapshots: SnapshotStore | None) -> None:
        self._store, self._snapshots = store, snapshots
        self._signer = Signer()
        self._threads = ThreadPoolExecutor(THREADS, "pull")
        self._renewed_at = 0.0
        self._renewer = ThreadPoolExecutor(1, "renew")

    def start(
        self, ticket: Ticket, blocks: dict[bytes, int], snapshot: int | None = None, *, release: bool
    ) -> Pull:
        """`blocks` are by their hashes, and `snapshot` takes any recurrent state after the last of them. With
        `release`, the lease is given up afterwards."""
        pull = Pull(ticket, blocks, snapshot)
        if blocks or release:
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
                self._ask(socket, self._store, ticket, [NO_BLOCK])

    def _connect(self, ticket: Ticket) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        socket.ipv6, socket.linger, socket.sndhwm = ":" in ticket.host, PATIENCE_MILLISECONDS, 0
        stores = filter(None, (self._store, self._snapshots))
        socket.maxmsgsize = max(2**10, *(chunk_blocks(store) * store.block_bytes for store in stores))
        socket.connect(endpoint(ticket.host, ticket.port))
        return socket

    def _run(self, pull: Pull, release: bool) -> None:
        started = time.perf_counter()
        try:
            with self._connect(pull.ticket) as socket:
                self._fetch_all(socket, pull)
                pull.seconds = time.perf_counter() - started
                pull.cancel()
                if release:
                    self._ask(socket, self._store, pull.ticket, [])
        finally:
            pull.cancel()

    def _ask(
        self, socket: zmq.Socket[bytes], store: BlockStore, ticket: Ticket, hashes: list[bytes]
    ) -> bytes:
        nonce = secrets.token_bytes(16)
        socket.send(self._signer.seal(Ask(ticket.lease, store.cache_kind, nonce, hashes)))
        return nonce

    def _fetch_all(self, socket: zmq.Socket[bytes], pull: Pull) -> None:
        """With recurrent layers, blocks are of use only if they all come, and the state after them too."""
        if not self._snapshots:
            pull.count = self._fetch(socket, self._store, pull, pull.blocks)
        elif pull.snapshot is not None:
            layers = self._snapshots.blocks_of(next(reversed(pull.blocks)), pull.snapshot)
            parts = (self._snapshots, layers), (self._store, pull.blocks)
            if all(self._fetch(socket, store, pull, blocks) == len(blocks) for store, blocks in parts):
                pull.count = len(pull.blocks)

    def _fetch(
        self, socket: zmq.Socket[bytes], store: BlockStore, pull: Pull, named: dict[bytes, int]
    ) -> int:
        """Returns how many of the first blocks it has filled."""
        hashes, blocks, size = list(named), list(named.values()), chunk_blocks(store)
        asked = count = 0
        nonces: deque[bytes] = deque()
        while count < len(hashes) and not pull.done:
            while asked < len(hashes) and len(nonces) < CHUNKS_IN_FLIGHT:
                nonces.append(self._ask(socket, store, pull.ticket, hashes[asked : asked + size]))
                asked += size
            if not socket.poll(PATIENCE_MILLISECONDS):
                break
            frames = socket.recv_multipart(copy=False)
            header, data = (
                self._signer.open(frames[0].bytes, Blocks),
                np.frombuffer(frames[-1].buffer, np.uint8),
            )
            wanted = blocks[count : count + size]
            if (
                not header
                or header.nonce != nonces.popleft()
                or len(data) != header.count * store.block_bytes
            ):
                break
            with pull.writing:
                if not pull.done:
                    store.copy_blocks(wanted[: header.count], data, to_device=True)
                    count += header.count
            if header.count < len(wanted):
                break
        return count
