"""Which of the cache's blocks each sequence holds."""

from collections import Counter
from collections.abc import Collection, Iterable

from fastdeploy_lite.cache_manager.block_pool import BlockPool, chained_hash
from fastdeploy_lite.config import Config
from fastdeploy_lite.sequence import Sequence


class Placement:
    def __init__(self, config: Config, pool: BlockPool) -> None:
        self._config = config
        self.pool = pool
        self.block_size = config.block_size
        self._reserve = config.decode_reserve_tokens if config.splitwise_role == "decode" else 0

    def hashes(self, sequence: Sequence, first: int, last: int) -> list[bytes]:
        hashes, size, request = sequence.block_hashes, self.block_size, sequence.request
        for index in range(len(hashes), last):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            images = b"".join(tile.digest for tile in request.tiles if tile.start // size == index)
            hashes.append(chained_hash(hashes[-1] if hashes else request.salt, tokens, images))
        return hashes[first:last]

    def hits(self, sequence: Sequence, most: int) -> list[int]:
        caches = self._config.enable_prefix_caching
        return self.pool.cached_prefix(self.hashes(sequence, 0, most)) if caches else []

    def is_coming(self, sequence: Sequence, index: int, running: Iterable[Sequence]) -> bool:
        """Whether a prompt that is already running has yet to compute this same block."""
        size = self.block_size
        return self._config.enable_prefix_caching and any(
            other.computed < (index + 1) * size <= len(other.tokens)
            and self.hashes(other, index, index + 1) == self.hashes(sequence, index, index + 1)
            for other in running
        )

    def spare_after(self, sequence: Sequence, hits: list[int], running: Iterable[Sequence]) -> int:
        """The blocks that admitting it would leave free, beyond those kept for expected output."""
        kept = sum(self._expected(each) - len(each.blocks) for each in running) if self._reserve else 0
        return self.pool.free - kept - self._expected(sequence) + sum(map(bool, map(self.pool.holders, hits)))

    def freed_by(self, sequences: Iterable[Sequence], hits: Collection[int]) -> int:
        """How many blocks would come free if they left, besides these hits."""
        holds = Counter(block for sequence in sequences for block in sequence.blocks)
        own = {block for block, count in holds.items() if count == self.pool.holders(block)}
        return len(own.difference(hits))

    def extend(self, sequence: Sequence, tokens: int, hits: Collection[int] = ()) -> bool:
        """Finds room for that many tokens in all, if there is any."""
        if tokens <= len(sequence.blocks) * self.block_size:
            return True
        missing = self._config.blocks_for(tokens) - len(sequence.blocks) - len(hits)
        blocks = self.pool.acquire(list(hits), missing)
        sequence.blocks.extend(blocks or ())
        return blocks is not None

    def advance(self, sequence: Sequence, computed: int) -> None:
        first, last = sequence.computed // self.block_size, computed // self.block_size
        sequence.computed = computed
        if last > first and self._config.enable_prefix_caching:
            for index, digest in enumerate(self.hashes(sequence, first, last), first):
                self.pool.publish(sequence.blocks[index], digest)

    def trim(self, sequence: Sequence) -> None:
        """Frees the blocks past those that are computed."""
        used = self._config.blocks_for(sequence.computed)
        self.pool.release(sequence.blocks[used:])
        del sequence.blocks[used:]

    def _expected(self, sequence: Sequence) -> int:
        request, known = sequence.request, len(sequence.tokens)
        # A reply's last token is never computed.
        longest = max(len(request.prompt) + request.max_tokens - 1, known)
        return min(self._config.blocks_for(min(known + self._reserve, longest)), self.pool.size)
