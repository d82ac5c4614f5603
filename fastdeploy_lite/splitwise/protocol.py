"""What prefill and decode nodes say to each other, and the key that they say it with.

A decode node asks for blocks by hash, a few at a time, so neither side buffers a whole prompt's cache. Each
message is signed, and a reply repeats its request's nonce. The blocks themselves are neither signed nor
encrypted, which would cost more than the transfer.
"""

import hmac
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.errors import startup_step

KEY_VARIABLE = "FD_TRANSFER_KEY"
SIGNATURE_BYTES = 32
CHUNK_BYTES = 2 * 2**20  # small enough to stay in the processor's cache between its copies
MAX_CHUNK_BLOCKS = 1024

Message = TypeVar("Message")


class BlockStore(Protocol):
    """A runner's cache. Another thread may copy blocks that no step is writing."""

    block_bytes: int
    cache_kind: bytes  # equal only where blocks mean the same: one model, block size and layout

    def copy_blocks(self, blocks: list[int], host: NDArray[np.uint8], *, to_device: bool) -> None: ...


class SnapshotStore(BlockStore, Protocol):
    """A runner's snapshots of recurrent state, each of which travels as several blocks."""

    def blocks_of(self, digest: bytes, snapshot: int) -> dict[bytes, int]: ...


class Ask(msgspec.Struct, tag=True, array_like=True):
    lease: str
    cache_kind: bytes
    nonce: bytes
    hashes: list[bytes]  # none: the lease is no longer needed


class Blocks(msgspec.Struct, tag=True, array_like=True):
    """Heads the bytes of the first `count` blocks that were asked for."""

    nonce: bytes
    count: int


def chunk_blocks(store: BlockStore) -> int:
    return min(MAX_CHUNK_BLOCKS, max(1, CHUNK_BYTES // store.block_bytes))


def endpoint(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}"


class Signer:
    def __init__(self) -> None:
        with startup_step(f"Cannot keep a transfer key; set {KEY_VARIABLE}"):
            self._key = os.fsencode(os.environ.get(KEY_VARIABLE, "").strip()) or _this_user_s_key()

    def seal(self, message: msgspec.Struct) -> bytes:
        body = msgspec.msgpack.encode(message)
        return hmac.digest(self._key, body, "sha256") + body

    def open(self, sealed: bytes, kind: type[Message]) -> Message | None:
        signature, body = sealed[:SIGNATURE_BYTES], sealed[SIGNATURE_BYTES:]
        if hmac.compare_digest(signature, hmac.digest(self._key, body, "sha256")):
            with suppress(msgspec.DecodeError):
                return msgspec.msgpack.decode(body, type=kind)
        return None


def _this_user_s_key() -> bytes:
    """Lets nodes on one machine trust each other with no set-up."""
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastdeploy_lite", "transfer.key")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        # Linked into place whole, since the nodes may start together.
        with NamedTemporaryFile(dir=path.parent, buffering=0) as draft, suppress(FileExistsError):
            draft.write(secrets.token_hex(32).encode())
            os.link(draft.name, path)
    return path.read_bytes()
