"""Who holds each cache block, and which blocks can be reused for a prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from hashlib import sha256


def chained_hash(previous: bytes, tokens: Sequence[int], images: bytes = b"") -> bytes:
    """Names a block by all the tokens and images up to its end. No prompt can be made to pose as another."""
    return sha256(previous + array("i", tokens).tobytes() + images).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._untouched = 0  # blocks from here on have never been written, so they cost no memory
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached, least recently used first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.empty + len(self._idle)

    @property
    def empty(self) -> int:
        return self.size - self._untouched + len(self._blank)

    def holders(self, block: int) -> int:
        return self._holders.get(block, 0)

    def cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in hashes:
            if (block := self._block_by_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def acquire(self, shared: Sequence[int], fresh: int) -> list[int] | None:
        """The shared blocks followed by `fresh` new ones, or None if there are not enough."""
        if fresh + sum(block in self._idle for block in shared) > self.free:
            return None
        for block in shared:
            self._idle.pop(block, None)
        blocks = [*shared, *(self._take() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] = self.holders(block) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: the end of a prefix is evicted before its start, which more prompts share.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._hash_by_block:
                self._idle[block] = None
            else:
                self._blank.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """It takes the place of an idle copy, which would be evicted from under the blocks that follow."""
        self.forget(self.cached_prefix([digest]))
        if self._block_by_hash.setdefault(digest, block) == block:
            self._hash_by_block[block] = digest

    def forget(self, blocks: Iterable[int]) -> None:
        """Those that nobody holds become blank."""
        for block in filter(self._idle.__contains__, blocks):
            del self._idle[block], self._block_by_hash[self._hash_by_block.pop(block)]
            self._blank.append(block)

    def evict_first(self, blocks: Iterable[int]) -> None:
        for block in filter(self._idle.__contains__, blocks):
            self._idle.move_to_end(block, last=False)

    def _take(self) -> int:
        if not self._blank:
            if self._untouched < self.size:
                self._untouched += 1
                return self._untouched - 1
            self.forget([next(iter(self._idle))])
        return self._blank.pop()
