"""The scheduler. It has no phases: each step spends a token budget on known tokens that are not computed.

Decoding, chunked prefill, a prefix hit, a hand-over and the recompute after a preemption are that one case.
"""

from collections import OrderedDict

from fastdeploy_lite.cache_manager.block_pool import BlockPool, chained_hash
from fastdeploy_lite.config import Config
from fastdeploy_lite.request import (
    EngineStats,
    Finish,
    Label,
    PromptReport,
    Request,
    ThinkingEnd,
    TokenOutput,
)
from fastdeploy_lite.sequence import Chunk, Follower, Sequence
from fastdeploy_lite.splitwise.lessor import Lessor
from fastdeploy_lite.splitwise.puller import Pull, Puller


class ResourceManagerV1:
    def __init__(
        self, config: Config, num_blocks: int, lessor: Lessor | None = None, puller: Puller | None = None
    ) -> None:
        """A prefill node has a `lessor`, and a decode node a `puller`."""
        self._config = config
        self._lessor = lessor
        self._puller = puller
        self.pool = BlockPool(num_blocks)
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self._pulls: dict[Sequence, Pull] = {}
        self._borrowers: set[Sequence] = set()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._failures: list[TokenOutput] = []
        self._stats = EngineStats()

    def add(self, request: Request, guide: Follower | None = None) -> None:
        self.waiting[request.id] = Sequence(request, request.prompt, guide)

    def remove(self, request_id: int) -> None:
        """Harmless if the request has already ended."""
        if sequence := self.running.get(request_id):
            self._vacate(sequence)
        elif sequence := self.waiting.pop(request_id, None):
            self.decline(sequence.request)

    def decline(self, request: Request) -> None:
        """Tells the prefill node that a request which was never admitted will not pull its blocks."""
        if self._puller and request.pull:
            self._puller.start(request.pull, [], [], release=request.ends_lease)

    def schedule(self) -> list[Chunk]:
        while self._lessor is not None and self._lessor.returned:
            self.pool.release(self._lessor.returned.popleft())
        chunks: list[Chunk] = []
        budget = self._config.max_num_batched_tokens
        preemptions = self._stats.preemptions
        for sequence in list(self.running.values()):
            if not budget or sequence.request.id not in self.running:
                break
            if self._is_ready(sequence) and self._grow(sequence):
                chunks.append(chunk := self._next_chunk(sequence, budget))
                budget -= chunk.end - chunk.start
        while budget and self.waiting and self._free_slots and self._stats.preemptions == preemptions:
            sequence = next(iter(self.waiting.values()))
            if not self._admit(sequence):
                break
            if self._is_ready(sequence):
                chunks.append(chunk := self._next_chunk(sequence, budget))
                budget -= chunk.end - chunk.start
        return chunks

    def lend(self, sequence: Sequence) -> bool:
        """Finds a position for one more draft token until `commit`. A draft preempts nobody."""
        if len(sequence.tokens) + len(sequence.drafts) == len(sequence.blocks) * self._config.block_size:
            if (blocks := self.pool.acquire((), 1)) is None:
                return False
            sequence.blocks.extend(blocks)
        self._borrowers.add(sequence)
        return True

    def commit(self, outputs: list[TokenOutput]) -> list[TokenOutput]:
        """Returns the outputs, and the failure of any request that a decode node has preempted."""
        for output in outputs:
            sequence = self.running.get(output.request_id)
            if sequence is None:  # aborted during the step
                continue
            known = len(sequence.tokens)
            if known == len(sequence.request.prompt):
                output.prompt = PromptReport(sequence.cached_tokens or 0, sequence.prompt_scores)
                output.thinking_end = output.thinking_end or sequence.request.thinking_end
            if sequence.computed < known:  # the last token was a draft, and proved right
                self._advance(sequence, known)
                self._stats.accepted_drafts += 1
            sequence.tokens.append(output.token)
            if output.finish:
                self._lease_out(sequence)
                self._vacate(sequence)
        while self._borrowers:
            self._settle(self._borrowers.pop())
        failures, self._failures = self._failures, []
        return outputs + failures

    def stats(self) -> EngineStats:
        stats = self._stats
        stats.running, stats.waiting = len(self.running), len(self.waiting)
        stats.cache_usage = 1 - self.pool.free / self.pool.size
        stats.leases = len(self._lessor or ())
        return stats

    def _settle(self, sequence: Sequence) -> None:
        self._stats.drafts += len(sequence.drafts)
        sequence.drafts.clear()
        used = self._config.blocks_for(sequence.computed)
        self.pool.release(sequence.blocks[used:])
        del sequence.blocks[used:]

    def _admit(self, sequence: Sequence) -> bool:
        """Takes blocks for every known token at once, so a prompt that starts can also finish."""
        request, size = sequence.request, self._config.block_size
        # A call's choices take turns, so that later ones find the first one's blocks in the prefix cache.
        if request.pull and any(pull.ticket == request.pull for pull in self._pulls.values()):
            return False
        # A hit yields no logits, so it stops short of the first position whose logits are needed.
        reusable = (sequence.unscored.start if sequence.unscored else len(sequence.tokens) - 1) // size
        hits = (
            self.pool.cached_prefix(self._hashes(sequence, 0, reusable))
            if self._config.enable_prefix_caching
            else []
        )
        blocks = self.pool.acquire(hits, self._config.blocks_for(len(sequence.tokens)) - len(hits))
        if blocks is None:
            return False
        sequence.blocks.extend(blocks)
        sequence.computed = len(hits) * size
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.tokens = sequence.tokens.copy()  # choices share their prompt for as long as they wait
        sequence.slot, sequence.slot_filled = self._free_slots.pop(), False
        self.running[request.id] = self.waiting.pop(request.id)
        if self._puller and request.pull:
            missing = self._hashes(sequence, len(hits), reusable), blocks[len(hits) : reusable]
            self._pulls[sequence] = self._puller.start(request.pull, *missing, release=request.ends_lease)
        elif self._puller:
            self._stats.missed_blocks += reusable - len(hits)
        return True

    def _is_ready(self, sequence: Sequence) -> bool:
        """Not while its blocks are on their way, or its grammar is out of time."""
        if pull := self._pulls.get(sequence):
            if not pull.done:
                return False
            del self._pulls[sequence]
            self._stats.pulled_blocks += pull.count
            self._stats.missed_blocks += len(pull.blocks) - pull.count
            self._stats.pull_seconds += pull.seconds if pull.count else 0
            self._advance(sequence, sequence.computed + pull.count * self._config.block_size)
        return not sequence.guide or sequence.guide.is_ready

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for the newest tokens by preempting the newest requests, perhaps this one."""
        if len(sequence.tokens) <= len(sequence.blocks) * self._config.block_size:
            return True
        missing = self._config.blocks_for(len(sequence.tokens)) - len(sequence.blocks)
        while (blocks := self.pool.acquire((), missing)) is None:
            newest = next(reversed(self.running.values()))
            self._preempt(newest)
            if newest is sequence:
                return False
        sequence.blocks.extend(blocks)
        return True

    def _next_chunk(self, sequence: Sequence, budget: int) -> Chunk:
        # If a grammar put the last pick off, its row is computed again.
        start, admitted = min(sequence.computed, len(sequence.tokens) - 1), not sequence.slot_filled
        sequence.slot_filled = True
        # Blocks are published before they are computed: each layer writes all of a step's keys before it
        # reads any, so a later request in this very step, such as another choice, can share them.
        self._advance(sequence, min(len(sequence.tokens), start + budget))
        return Chunk(sequence, start, sequence.computed, admitted)

    def _advance(self, sequence: Sequence, computed: int) -> None:
        first, last = sequence.computed // self._config.block_size, computed // self._config.block_size
        sequence.computed = computed
        if last > first and self._config.enable_prefix_caching:
            for index, digest in enumerate(self._hashes(sequence, first, last), first):
                self.pool.publish(sequence.blocks[index], digest)

    def _hashes(self, sequence: Sequence, first: int, last: int) -> list[bytes]:
        hashes, size = sequence.block_hashes, self._config.block_size
        for index in range(len(hashes), last):
            tokens = sequence.tokens[index * size : (index + 1) * size]
            images = b"".join(tile.digest for tile in sequence.request.tiles if tile.start // size == index)
            hashes.append(chained_hash(hashes[-1] if hashes else bytes(32), tokens, images))
        return hashes[first:last]

    def _lease_out(self, sequence: Sequence) -> None:
        full = len(sequence.request.prompt) // self._config.block_size
        if self._lessor is not None and sequence.request.lease and full:
            held = self.pool.acquire(sequence.blocks[:full], 0) or []
            self._lessor.grant(sequence.request.lease, self._hashes(sequence, 0, full), held)

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._stats.preemptions += 1
        request_id = sequence.request.id
        if self._config.splitwise_role == "decode":
            # A recompute is a prefill, and would stall every other stream: what this role exists to avoid.
            self._failures.append(
                TokenOutput(request_id, 0, Label.REJECTED, Finish.PREEMPTED, ThinkingEnd.NOT_HERE)
            )
        else:
            self.waiting[request_id] = sequence
            self.waiting.move_to_end(request_id, last=False)

    def _vacate(self, sequence: Sequence) -> None:
        if pull := self._pulls.pop(sequence, None):
            pull.cancel()
        del self.running[sequence.request.id]
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        self._free_slots.append(sequence.slot)
        sequence.computed = 0
