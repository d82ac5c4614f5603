"""The decode node's side: fills reserved blocks from a prefill node, beside the step loop."""

import secrets
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import zmq

from fastdeploy_lite.request import Ticket
from fastdeploy_lite.splitwise.protocol import Ask, Blocks, BlockStore, Signer, chunk_blocks, endpoint

THREADS = 8
CHUNKS_IN_FLIGHT = 4
PATIENCE_MILLISECONDS = 3000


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

    def start(self, ticket: Ticket, hashes: list[bytes], blocks: list[int], *, release: bool) -> Pull:
        """With `release`, the lease is given up afterwards."""
        pull = Pull(ticket, hashes, blocks)
        if hashes or release:
            self._threads.submit(self._run, pull, release)
        return pull

    def _run(self, pull: Pull, release: bool) -> None:
        started = time.perf_counter()
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        with socket:
            try:
                socket.ipv6, socket.linger = ":" in pull.ticket.host, PATIENCE_MILLISECONDS
                socket.maxmsgsize = max(chunk_blocks(self._store) * self._store.block_bytes, 2**10)
                socket.connect(endpoint(pull.ticket.host, pull.ticket.port))
                self._fetch(socket, pull)
            finally:
                pull.seconds = time.perf_counter() - started
                pull.cancel()
            if release:
                self._ask(socket, pull.ticket, [])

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
