"""The scheduler. It has no phases: each step spends a token budget on known tokens that are not computed.

Decoding, chunked prefill, a prefix hit, a hand-over and the recompute after a preemption are that one case.
"""

import heapq
from collections.abc import Callable

from msgspec.structs import replace

from fastdeploy_lite.cache_manager.block_pool import BlockPool
from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.sched.fairness import Shares
from fastdeploy_lite.engine.sched.hand_over import HandOver
from fastdeploy_lite.engine.sched.pace import Pace
from fastdeploy_lite.engine.sched.placement import Placement
from fastdeploy_lite.engine.sched.prompt_scores import PromptScores
from fastdeploy_lite.engine.sched.queue import Queue
from fastdeploy_lite.engine.sched.snapshots import Snapshots
from fastdeploy_lite.request import (
    EngineStats,
    Finish,
    Label,
    PromptReport,
    Request,
    ThinkingEnd,
    TokenOutput,
)
from fastdeploy_lite.sequence import Chunk, Sequence
from fastdeploy_lite.splitwise.lessor import Lessor
from fastdeploy_lite.splitwise.puller import Puller
from fastdeploy_lite.step import Admission, Mask, StepPlan, StepResult


class ResourceManagerV1:
    def __init__(
        self,
        config: Config,
        num_blocks: int,
        lessor: Lessor | None = None,
        puller: Puller | None = None,
        sits_out: Callable[[int], bool] = lambda _: False,
        num_snapshots: int = 0,
    ) -> None:
        """A prefill node has a `lessor`, and a decode node a `puller`. `sits_out` takes a request's id. Only
        a model with recurrent layers has snapshots."""
        self._config = config
        self._sits_out = sits_out
        self._recomputes = config.splitwise_role != "decode"
        self.pool = BlockPool(num_blocks)
        self._placement = Placement(config, self.pool)
        self.snapshots = Snapshots(config, num_snapshots, self._placement) if num_snapshots else None
        self.waiting = Queue()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.pace = Pace()
        self._shares = Shares()
        self._scores = PromptScores()
        self._borrowers: set[Sequence] = set()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._failures: list[TokenOutput] = []
        self._stats = EngineStats()
        self.hand_over = HandOver(lessor, puller, self._placement, self.snapshots, self._stats)
        self._chunks: dict[Sequence, Chunk] = {}  # of the step that is being scheduled
        self._budget = 0
        self.is_unchanged = False  # no request has come, gone or moved since `schedule` began

    def add(self, request: Request) -> None:
        self.waiting.add(Sequence(request, request.prompt))
        self._scores.add(request)
        self.is_unchanged = False

    def remove(self, request_id: int) -> None:
        """Harmless if the request has already ended."""
        self._scores.pop(request_id, None)
        self._stats.admitted.pop(request_id, None)
        if sequence := self.running.get(request_id):
            self._vacate(sequence)
        elif sequence := self.waiting.get(request_id):
            self.waiting.remove(sequence)
            self.is_unchanged = False
            self.hand_over.decline(sequence.request)

    def schedule(self) -> list[Chunk]:
        self.hand_over.tend(self.waiting)
        self.is_unchanged = True
        ready = [each for each in list(self.running.values()) if self._is_ready(each) and self._grow(each)]
        # After a preemption for blocks, a newcomer would only cause the next.
        entrants = self._entrants() if self.waiting and self.is_unchanged else []
        self._chunks, self._budget = {}, self._config.max_num_batched_tokens
        behind = []
        for sequence in ready:
            if sequence.slot >= 0 and len(sequence.tokens) - sequence.computed > 1:
                behind.append(sequence)
            elif sequence.slot >= 0 and self._budget:
                self._spend(sequence, 1)
        if behind or entrants:
            is_shared = len(self._shares.keys() | {each.call for each in entrants}) > 1
            self._budget = int(min(self._budget, self.pace.prompt_rows(len(self._chunks), shared=is_shared)))
            self._share_out(list(dict.fromkeys(behind + entrants)))
        return list(self._chunks.values())

    def look_ahead(self, chunks: list[Chunk]) -> bool:
        """Whether the next step will repeat this one while `is_unchanged`. If so, its blocks are taken."""
        is_steady = self.is_unchanged and len(chunks) == len(self.running) and not self._borrowers
        return (
            is_steady
            and all(chunk.decodes and chunk.sequence.tokens_left > 1 for chunk in chunks)
            and all(self._make_room(chunk.sequence, chunk.end + 1) for chunk in chunks)
        )

    def plan(self, chunks: list[Chunk], mask_of: Callable[[int], Mask], now: float) -> StepPlan:
        """For the scheduled chunks, with any drafts added."""
        spans, admissions, interruptions = [], [], {}
        for chunk in chunks:
            sequence, request = chunk.sequence, chunk.sequence.request
            unscored = self._scores.missing(request)
            spans.append(chunk.span(mask_of(request.id), (unscored.start, min(unscored.stop, chunk.end))))
            if chunk.admitted:
                self._stats.admitted[request.id] = now
                plain = replace(request, answer_format=None, tool_calls=None)
                admissions.append(Admission(sequence.slot, plain, sequence.tokens.copy()))
            if (sequence.interrupt_if_due(now) or chunk.admitted) and sequence.interruption:
                interruptions[sequence.slot] = sequence.interruption
        return StepPlan(spans, admissions, interruptions, any(chunk.sequence.drafts for chunk in chunks))

    def lend(self, sequence: Sequence) -> bool:
        """Finds a position for one more draft token until `commit`. A draft preempts nobody."""
        self._borrowers.add(sequence)
        return self._make_room(sequence, sequence.end + 1)

    def commit(self, result: StepResult) -> list[TokenOutput]:
        """Returns the outputs, and the failure of any request that a decode node has preempted."""
        for request_id, scores in result.prompt_scores.items():
            self._scores.get(request_id, []).extend(scores)
        finished = []
        for output in result.outputs:
            sequence = self.running.get(output.request_id)
            if sequence is None:  # aborted during the step
                continue
            known = len(sequence.tokens)
            if known == len(sequence.request.prompt):
                scores = self._scores.pop(output.request_id, [])
                output.prompt = PromptReport(sequence.cached_tokens or 0, scores)
                output.thinking_end = output.thinking_end or sequence.request.thinking_end
            if sequence.computed < known:  # the last token was a draft, and proved right
                self._placement.advance(sequence, known)
                self._stats.accepted_drafts += 1
            sequence.tokens.append(output.token)
            if output.finish:
                finished.append(sequence)
        if self.snapshots:
            self.snapshots.commit(self.running.values())
        for sequence in finished:
            self.hand_over.lease_out(sequence)
            self._vacate(sequence)
        while self._borrowers:
            sequence = self._borrowers.pop()
            self._stats.drafts += len(sequence.drafts)
            sequence.drafts.clear()
            self._placement.trim(sequence)
        failures, self._failures = self._failures, []
        return result.outputs + failures

    def stats(self) -> EngineStats:
        stats = self._stats
        stats.running, stats.waiting = len(self.running), len(self.waiting)
        stats.free_blocks, stats.empty_blocks = self.pool.free, self.pool.empty
        stats.leases = self.hand_over.leases
        return stats

    def _entrants(self) -> list[Sequence]:
        """Those that have pushed their way in, and those that the free slots are for."""
        may_push = self._recomputes and bool(self.running)
        last_rank = max(map(self._shares.rank, self.running.values())) if may_push else ()
        pushed: list[Sequence] = []
        entitled: list[Sequence] = []
        for sequence in sorted(self.waiting.firsts(), key=lambda each: (self._shares.rank(each), each.turn)):
            has_slot = len(self._free_slots) > len(entitled)
            outranks = self._shares.rank(sequence) < last_rank
            if outranks and self._push_in(sequence, needs_slot=not has_slot):
                pushed.append(sequence)
            elif has_slot:
                entitled.append(sequence)
            elif not outranks:
                break
        return [each for each in pushed if each.slot >= 0] + entitled

    def _push_in(self, sequence: Sequence, *, needs_slot: bool) -> bool:
        """If it lacks room that lower ranks can give, they are preempted and it is admitted."""
        if (hits := self._hits(sequence)) is None:
            return False
        spare, victims = self._placement.spare_after(sequence, hits, ()), []
        for victim in (
            self._shares.yielding_to(sequence, self.running.values()) if needs_slot or spare < 0 else ()
        ):
            victims.append(victim)
            if spare + self._placement.freed_by(victims, hits) >= 0:
                for each in victims:
                    each.turn = 0  # or it would soon be the eldest, and take the room back
                    self._preempt(each)
                self._admit(sequence, hits)
                return True
        return False

    def _share_out(self, contenders: list[Sequence]) -> None:
        """Half of what decoding leaves goes to the eldest, so nothing starves, and the rest to those that
        need least. A waiting request is admitted when its tokens are due."""
        unadmitted = {each for each in contenders if each.slot < 0}
        blocked: Sequence | None = None

        def entry(sequence: Sequence) -> tuple[tuple[int, int], int, int, Sequence]:
            return (
                self._shares.rank(sequence),
                len(sequence.tokens) - sequence.computed,
                sequence.turn,
                sequence,
            )

        def serve(sequence: Sequence, tokens: int) -> bool:
            nonlocal blocked
            if sequence in unadmitted:
                unadmitted.remove(sequence)
                if (
                    sequence is not self.waiting.first_of(sequence.call)
                    or (hits := self._hits(sequence)) is None
                ):
                    return False
                if not self._has_room(sequence, hits, blocked):
                    blocked = blocked or sequence
                    return False
                self._admit(sequence, hits)
                if len(self._free_slots) > len(unadmitted) and (
                    next_up := self.waiting.first_of(sequence.call)
                ):
                    unadmitted.add(next_up)
                    heapq.heappush(heap, entry(next_up))
            if sequence.slot < 0 or not self._is_ready(sequence):
                return False
            self._spend(sequence, tokens)
            return True

        heap: list[tuple[tuple[int, int], int, int, Sequence]] = []
        first_priority = min(each.request.priority for each in contenders)
        for sequence in sorted(contenders, key=lambda each: each.turn):
            is_due = self._budget and sequence.request.priority == first_priority
            if is_due and serve(sequence, (self._budget + 1) // 2):
                break
        heap += map(entry, contenders)
        heapq.heapify(heap)
        while heap and self._budget:
            serve(heapq.heappop(heap)[-1], self._budget)

    def _spend(self, sequence: Sequence, tokens: int) -> None:
        """Blocks are published before they are computed: each layer writes all of a step's keys before it
        reads any, so a later request in this very step, such as another choice, can share them."""
        known = len(sequence.tokens)
        if not (chunk := self._chunks.get(sequence)):
            start = min(sequence.computed, known - 1)  # a pick that was put off is computed again
            chunk, sequence.slot_filled = Chunk(sequence, start, start, not sequence.slot_filled), True
        end = min(known, chunk.end + tokens)
        self._budget -= end - chunk.end
        if self.snapshots:
            self.snapshots.reserve(sequence, sequence.computed, end)
        self._placement.advance(sequence, end)
        self._chunks[sequence] = Chunk(sequence, chunk.start, end, chunk.admitted)

    def _make_room(self, sequence: Sequence, end: int) -> bool:
        """For a row whose token is not yet known."""
        if self.snapshots:
            self.snapshots.reserve(sequence, end - 1, end)
        return self._placement.extend(sequence, end)

    def _reusable(self, sequence: Sequence) -> int:
        """A hit yields no logits, so it stops short of the first position whose logits are needed."""
        unscored = self._scores.missing(sequence.request)
        return (unscored.start if unscored else len(sequence.tokens) - 1) // self._config.block_size

    def _hits(self, sequence: Sequence) -> list[int] | None:
        """None: it had better wait, as when a running request is about to do some of its work."""
        request, running = sequence.request, self.running.values()
        if self.hand_over.is_pulling_for(request):
            return None
        if self._scores.missing(request) and any(
            self._scores.are_shared(request, o.request) for o in running
        ):
            return None
        hits = self._placement.hits(sequence, most := self._reusable(sequence))
        if len(hits) < most and self._placement.is_coming(sequence, len(hits), running):
            return None
        usable = self.snapshots.usable(sequence, len(hits)) if self.snapshots else len(hits)
        return None if usable is None else hits[:usable]

    def _has_room(self, sequence: Sequence, hits: list[int], blocked: Sequence | None) -> bool:
        """It may pass one that waits for blocks, if that will still fit when those before it have ended."""
        running = self.running.values()
        spare = self._placement.spare_after(sequence, hits, running)
        if spare < 0 or not blocked or sequence.request.priority < blocked.request.priority:
            return spare >= 0
        later = [each for each in running if each.turn > blocked.turn]
        to_come = self._placement.freed_by((each for each in running if each.turn < blocked.turn), hits)
        blocked_needs = self.pool.free - self._placement.spare_after(blocked, [], ())
        return self._placement.spare_after(sequence, hits, later) + to_come >= blocked_needs

    def _admit(self, sequence: Sequence, hits: list[int]) -> None:
        """Takes blocks for every known token at once, so a prompt that starts can also finish."""
        request, missing = sequence.request, range(len(hits), self._reusable(sequence))
        sequence.computed = len(hits) * self._config.block_size
        if self.snapshots:
            self.snapshots.admit(sequence, len(self._placement.hits(sequence, missing.stop)))
        self._placement.extend(sequence, len(sequence.tokens), hits)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            sequence.tokens = sequence.tokens.copy()  # choices share their prompt for as long as they wait
        sequence.slot, sequence.slot_filled = self._free_slots.pop(), False
        self.waiting.remove(sequence)
        self.running[request.id] = sequence
        self._shares.count(sequence, 1)
        self.hand_over.pull(sequence, missing)

    def _is_ready(self, sequence: Sequence) -> bool:
        """Not while its blocks are on their way, or its grammar is out of time."""
        has_arrived = self.hand_over.has_arrived(sequence)
        return has_arrived and sequence.slot >= 0 and not self._sits_out(sequence.request.id)

    def _grow(self, sequence: Sequence) -> bool:
        """Finds room for the newest tokens by preempting those that rank last, perhaps this one."""
        while sequence.slot >= 0 and not self._placement.extend(sequence, len(sequence.tokens)):
            running = self.running.values()
            self._preempt(self._shares.last_ranked(running) if self._recomputes else next(reversed(running)))
        return sequence.slot >= 0

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self._stats.preemptions += 1
        if self._recomputes:
            self.waiting.add(sequence, in_front=True)
        else:  # a recompute is a prefill, and would stall every other stream: what this role exists to avoid
            self._scores.pop(request_id := sequence.request.id, None)
            self._failures.append(
                TokenOutput(request_id, 0, Label.REJECTED, Finish.PREEMPTED, ThinkingEnd.NOT_HERE)
            )

    def _vacate(self, sequence: Sequence) -> None:
        self.hand_over.cancel(sequence)
        del self.running[sequence.request.id]
        self.is_unchanged = False
        self._shares.count(sequence, -1)
        self._free_slots.append(sequence.slot)
        if self.snapshots:
            self.snapshots.vacate(sequence)
        sequence.slot, sequence.computed = -1, 0
        self._placement.trim(sequence)
