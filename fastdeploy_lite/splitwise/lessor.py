"""The prefill node's side: keeps a prompt's blocks until they are pulled, refused or expired."""

import threading
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import zmq

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import startup_step
from fastdeploy_lite.splitwise.protocol import (
    Ask,
    Blocks,
    BlockStore,
    Signer,
    SnapshotStore,
    chunk_blocks,
    endpoint,
)

POLL_MILLISECONDS = 100
MAX_ASK_BYTES = 2**16


@dataclass(slots=True)
class _Lease:
    expires: float = 0
    blocks: list[int] = field(default_factory=list)
    snapshots: list[int] = field(default_factory=list)
    by_hash: defaultdict[bytes, dict[bytes, int]] = field(
        default_factory=lambda: defaultdict(dict)
    )  # by kind


class Lessor:
    """Serves from a thread of its own, so a transfer waits for no step. Only the scheduler frees blocks."""

    def __init__(self, store: BlockStore, snapshots: SnapshotStore | None, config: Config, host: str) -> None:
        self._store, self._snapshots = store, snapshots
        self._by_kind = {each.cache_kind: each for each in (store, snapshots) if each}
        self._seconds = config.lease_seconds
        self._signer = Signer()
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}
        self.returned: deque[tuple[list[int], list[int]]] = deque()  # blocks, and snapshots
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        for option, value in ((zmq.IPV6, ":" in host), (zmq.MAXMSGSIZE, MAX_ASK_BYTES), (zmq.SNDHWM, 16)):
            self._socket.setsockopt(option, value)
        with startup_step(f"Cannot listen for transfers on {host} port {config.transfer_port}"):
            self._socket.bind(endpoint(host, config.transfer_port))
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        threading.Thread(target=self._serve, daemon=True).start()

    def __len__(self) -> int:
        return len(self._leases)

    def grant(self, name: str, blocks: dict[bytes, int], snapshots: dict[bytes, int]) -> None:
        """Takes over one hold on each. They are by hash. A call with several prompts adds to one lease."""
        with self._lock:
            lease = self._leases.setdefault(name, _Lease())
            lease.expires = time.monotonic() + self._seconds
            lease.blocks += blocks.values()
            lease.snapshots += snapshots.values()
            lease.by_hash[self._store.cache_kind].update(blocks)
            for digest, snapshot in snapshots.items():
                assert self._snapshots
                lease.by_hash[self._snapshots.cache_kind].update(self._snapshots.blocks_of(digest, snapshot))

    def _serve(self) -> None:
        while True:
            if self._socket.poll(POLL_MILLISECONDS):
                peer, *frames = self._socket.recv_multipart()
                if ask := self._signer.open(frames[-1], Ask):
                    self._answer(peer, ask)
            with self._lock:
                now = time.monotonic()
                expired = [name for name, lease in self._leases.items() if lease.expires < now]
            for name in expired:
                self._end(name)

    def _answer(self, peer: bytes, ask: Ask) -> None:
        lease, blocks = self._leases.get(ask.lease), []
        store = self._by_kind.get(ask.cache_kind, self._store)
        if lease and ask.cache_kind == store.cache_kind:
            lease.expires = time.monotonic() + self._seconds
            by_hash = lease.by_hash[ask.cache_kind]
            blocks = [
                by_hash[each] for each in takewhile(by_hash.__contains__, ask.hashes[: chunk_blocks(store)])
            ]
        if not ask.hashes:
            return self._end(ask.lease)
        data = np.empty(len(blocks) * store.block_bytes, np.uint8)
        store.copy_blocks(blocks, data, to_device=False)
        header = self._signer.seal(Blocks(ask.nonce, len(blocks)))
        self._socket.send_multipart([peer, header, data.data], copy=False)
        return None

    def _end(self, name: str) -> None:
        """Harmless to repeat."""
        with self._lock:
            if lease := self._leases.pop(name, None):
                self.returned.append((lease.blocks, lease.snapshots))
