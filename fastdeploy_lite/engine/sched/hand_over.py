"""The scheduler's part in disaggregation: what a prefill node lends, and what a decode node pulls."""

from fastdeploy_lite.engine.sched.placement import Placement
from fastdeploy_lite.engine.sched.queue import Queue
from fastdeploy_lite.engine.sched.snapshots import Snapshots
from fastdeploy_lite.request import EngineStats, Request
from fastdeploy_lite.sequence import Sequence
from fastdeploy_lite.splitwise.lessor import Lessor
from fastdeploy_lite.splitwise.puller import Pull, Puller


class HandOver:
    """It does nothing on a mixed node, which has neither a lessor nor a puller."""

    def __init__(
        self,
        lessor: Lessor | None,
        puller: Puller | None,
        placement: Placement,
        snapshots: Snapshots | None,
        stats: EngineStats,
    ) -> None:
        self._lessor = lessor
        self._puller = puller
        self._placement = placement
        self._snapshots = snapshots
        self._stats = stats
        self._pulls: dict[Sequence, Pull] = {}

    @property
    def leases(self) -> int:
        return len(self._lessor or ())

    def tend(self, waiting: Queue) -> None:
        """Before each step: frees what ended leases held, and keeps those of waiting requests from ending."""
        while self._lessor is not None and self._lessor.returned:
            blocks, snapshots = self._lessor.returned.popleft()
            self._placement.pool.release(blocks)
            if self._snapshots:
                self._snapshots.pool.release(snapshots)
        if self._puller and waiting:
            self._puller.renew(lambda: {each.request.pull for each in waiting.firsts()})

    def lease_out(self, sequence: Sequence) -> None:
        full = len(sequence.request.prompt) // self._placement.block_size
        if self._lessor is None or not sequence.request.lease or not full:
            return
        self._placement.pool.acquire(sequence.blocks[:full], 0)
        snapshots = self._snapshots.hold_prompt_end(sequence) if self._snapshots else {}
        self._lessor.grant(sequence.request.lease, self._named(sequence, range(full)), snapshots)

    def decline(self, request: Request) -> None:
        """Tells the prefill node that a request which was never admitted will not pull its blocks."""
        if self._puller and request.pull:
            self._puller.start(request.pull, {}, release=request.ends_lease)

    def is_pulling_for(self, request: Request) -> bool:
        """Whether another choice is bringing the same blocks."""
        return bool(request.pull) and any(pull.ticket == request.pull for pull in self._pulls.values())

    def pull(self, sequence: Sequence, missing: range) -> None:
        request = sequence.request
        if self._puller and request.pull:
            blocks, snapshot = self._named(sequence, missing), None
            if self._snapshots and blocks:
                snapshot = self._snapshots.reserve_at(sequence, missing.stop * self._placement.block_size)
            self._pulls[sequence] = self._puller.start(
                request.pull, blocks, snapshot, release=request.ends_lease
            )
        elif self._puller:
            self._stats.missed_blocks += len(missing)

    def has_arrived(self, sequence: Sequence) -> bool:
        """Once its pull has ended, what that brought counts as computed."""
        pull = self._pulls.get(sequence)
        if not pull or not pull.done:
            return not pull
        del self._pulls[sequence]
        self._stats.pulled_blocks += pull.count
        self._stats.missed_blocks += len(pull.blocks) - pull.count
        self._stats.failed_pulls += pull.count < len(pull.blocks)
        if pull.count:
            self._stats.pull_seconds += pull.seconds
            self._placement.advance(sequence, sequence.computed + pull.count * self._placement.block_size)
            if self._snapshots:
                self._snapshots.start_from_pulled(sequence)
        return True

    def cancel(self, sequence: Sequence) -> None:
        if pull := self._pulls.pop(sequence, None):
            pull.cancel()

    def _named(self, sequence: Sequence, indices: range) -> dict[bytes, int]:
        hashes = self._placement.hashes(sequence, indices.start, indices.stop)
        return dict(zip(hashes, sequence.blocks[indices.start : indices.stop], strict=True))
