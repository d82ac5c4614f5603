"""The scheduler. It has no phases: each step spends a token budget on tokens that are known but not computed.

Decoding, chunked prefill, a prefix hit and the recompute after a preemption are all that one case.
"""

from collections import OrderedDict

from fastdeploy_lite.cache_manager.block_pool import BlockPool, chained_hash
from fastdeploy_lite.config import Config
from fastdeploy_lite.request import EngineStats, PromptReport, Request, TokenOutput
from fastdeploy_lite.sequence import Chunk, Follower, Sequence


class ResourceManagerV1:
    def __init__(self, config: Config, num_blocks: int) -> None:
        self._config = config
        self.pool = BlockPool(num_blocks)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._preemptions = 0

    def add(self, request: Request, guide: Follower | None = None) -> None:
        self.waiting[request.id] = Sequence(request, list(request.prompt), guide)

    def remove(self, request_id: int) -> None:
        """Harmless if the request has already ended."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.get(request_id):
            self._vacate(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._config.max_num_batched_tokens
        preemptions = self._preemptions
        for sequence in list(self.running.values()):
            if sequence.guide and not sequence.guide.ready:
                continue
            if not budget or sequence.request.id not in self.running or not self._grow(sequence):
                break
            chunks.append(self._next_chunk(sequence, budget, admitted=False))
            budget -= chunks[-1].end - chunks[-1].start
        while budget and self.waiting and self._free_slots and self._preemptions == preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            chunks.append(self._next_chunk(sequence, budget, admitted=True))
            budget -= chunks[-1].end - chunks[-1].start
        return chunks

    def commit(self, outputs: list[TokenOutput]) -> None:
        for output in outputs:
            sequence = self.running.get(output.request_id)
            if sequence is None:  # aborted during the step
                continue
            if len(sequence.tokens) == len(sequence.request.prompt):
                output.prompt = PromptReport(sequence.cached_tokens or 0, sequence.prompt_scores)
            sequence.tokens.append(output.token)
            if output.finish:
                self._vacate(sequence)

    def stats(self) -> EngineStats:
        usage = 1 - self.pool.free / self.pool.size
        return EngineStats(len(self.running), len(self.waiting), usage, self._preemptions)

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._config.block_size)

    def _admit(self, sequence: Sequence) -> bool:
        """Takes blocks for every known token at once, so a prompt that starts can also finish."""
        size = self._config.block_size
        # A hit yields no logits, so it stops short of the first position whose logits are needed.
        reusable = sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1
        hits = self.pool.cached_prefix(self._hashes(sequence, 0, reusable // size))
        blocks = self.pool.acquire(hits, self._blocks_for(sequence) - len(hits))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.computed = len(hits) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
        sequence.slot = self._free_slots.pop()
        self.running[sequence.request.id] = self.waiting.pop(sequence.request.id)
        return True

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for the newest tokens by preempting the newest requests, perhaps this one."""
        missing = self._blocks_for(sequence) - len(sequence.blocks)
        if not missing:
            return True
        while (blocks := self.pool.acquire((), missing)) is None:
            newest = next(reversed(self.running.values()))
            self._preempt(newest)
            if newest is sequence:
                return False
        sequence.blocks.extend(blocks)
        return True

    def _next_chunk(self, sequence: Sequence, budget: int, *, admitted: bool) -> Chunk:
        start = sequence.computed
        end = sequence.computed = min(len(sequence.tokens), start + budget)
        # Published before they are computed: each layer writes all of a step's keys before it reads any,
        # so a later request in this very step, such as another choice of the same prompt, can share them.
        first, last = start // self._config.block_size, end // self._config.block_size
        if last > first:
            for index, digest in enumerate(self._hashes(sequence, first, last), first):
                self.pool.publish(sequence.blocks[index], digest)
        return Chunk(sequence, start, end, admitted)

    def _hashes(self, sequence: Sequence, first: int, last: int) -> list[bytes]:
        if not self._config.enable_prefix_caching:
            return []
        hashes, size = sequence.block_hashes, self._config.block_size
        for index in range(len(hashes), last):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            hashes.append(chained_hash(hashes[-1] if hashes else b"", tokens))
        return hashes[first:last]

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting[sequence.request.id] = sequence
        self.waiting.move_to_end(sequence.request.id, last=False)
        self._preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        self._free_slots.append(sequence.slot)
        sequence.computed = 0
