"""Which states of recurrent layers are saved, and which a sequence starts from.

A state cannot be cut back, so a prefix can be reused only up to a block at whose end the state was saved. A
snapshot has that block's name. It is worth a thousand tokens or more of keys and values, so few are kept.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from fastdeploy_lite.cache_manager.block_pool import BlockPool
from fastdeploy_lite.config import Config
from fastdeploy_lite.engine.sched.placement import Placement
from fastdeploy_lite.sequence import Sequence

# The state is saved this often, so that a prompt may part from an earlier one anywhere.
INTERVAL_TOKENS = 256
# A template that drops past thinking renders the last few tokens of a prompt otherwise in the next turn.
OPENING_TOKENS = 8


@dataclass(slots=True)
class _Marks:
    """Positions that matter to one sequence."""

    fork: int  # where its prompt parts from those that came before, as more are likely to
    anchors: set[int]  # that, where it started from, and the end of its prompt
    regular: deque[int] = field(default_factory=deque)  # its latest two at intervals
    newest: int = 0  # the one nearest its end, if that is none of the others


class Snapshots:
    def __init__(self, config: Config, size: int, placement: Placement) -> None:
        self.pool = BlockPool(size)
        self._placement = placement
        self._block = config.block_size
        self._caches = config.enable_prefix_caching
        self._interval = max(self._floor(INTERVAL_TOKENS), self._block)
        self._marks: dict[Sequence, _Marks] = {}

    def usable(self, sequence: Sequence, hits: int) -> int | None:
        """How many of the hits it can start after. None: it had better wait, since a running request is about
        to save more, or its hand-over would lack a snapshot to start from and one to send or receive."""
        if (sequence.request.lease or sequence.request.pull) and self.pool.free < min(2, self.pool.size):
            return None
        usable = next((end for end in range(hits, 0, -1) if self._find(sequence, end * self._block)), 0)
        for other, marks in self._marks.items() if usable < hits else ():
            coming = [position for position in other.saves if position <= other.computed]
            for position in [*coming, marks.fork] if marks.fork > other.computed else coming:
                is_better = usable * self._block < position <= hits * self._block
                if is_better and self._digest(other, position) == self._digest(sequence, position):
                    return None
        return usable

    def admit(self, sequence: Sequence, hits: int) -> None:
        """It starts from its `computed` tokens, though that many blocks were cached."""
        fork, opening = hits * self._block, self._floor(len(sequence.request.prompt) - OPENING_TOKENS)
        self._marks[sequence] = _Marks(fork, {fork, sequence.computed, opening, self._prompt_end(sequence)})
        sequence.load = self._hold(sequence, sequence.computed)
        if sequence.request.lease and self._prompt_end(sequence) > sequence.computed:
            self.reserve_at(sequence, self._prompt_end(sequence))

    def hold_prompt_end(self, sequence: Sequence) -> dict[bytes, int]:
        """The snapshot that a decode node needs, by its name, if it is still here. The caller releases it."""
        position = self._prompt_end(sequence)
        held = self._hold(sequence, position)
        return {} if held is None else {self._digest(sequence, position): held}

    def reserve(self, sequence: Sequence, start: int, end: int) -> None:
        """For rows that are about to be computed. When all snapshots are in use, it saves none."""
        for position in range(self._floor(start) + self._block, end + 1, self._block) if self._caches else ():
            if self._is_wanted(sequence, position):
                self.reserve_at(sequence, position)

    def reserve_at(self, sequence: Sequence, position: int) -> int | None:
        if position not in sequence.saves and (taken := self.pool.acquire([], 1)):
            sequence.saves[position] = taken[0]
        return sequence.saves.get(position)

    def start_from_pulled(self, sequence: Sequence) -> None:
        """What was reserved at its `computed` tokens has been filled by another node."""
        self._unload(sequence)
        sequence.load = sequence.saves.pop(sequence.computed)
        self.pool.publish(sequence.load, self._digest(sequence, sequence.computed))

    def commit(self, sequences: Iterable[Sequence]) -> None:
        """After a step, names what it saved. A draft's snapshot stays reserved until the draft is right."""
        for sequence in sequences:
            if sequence.load is not None and sequence.slot_filled:
                self._unload(sequence)
            for position in sorted(sequence.saves):
                if position <= sequence.computed and not self._awaits_lease(sequence, position):
                    self._publish(sequence, position)

    def vacate(self, sequence: Sequence) -> None:
        self._unload(sequence)
        self.pool.release(list(sequence.saves.values()))
        sequence.saves.clear()
        self._refresh(sequence, self._marks.pop(sequence))

    def _awaits_lease(self, sequence: Sequence, position: int) -> bool:
        """Such a snapshot stays reserved until its prompt is done, or it could be evicted."""
        is_unfinished = sequence.computed < len(sequence.request.prompt)
        return bool(sequence.request.lease) and is_unfinished and position == self._prompt_end(sequence)

    def _is_wanted(self, sequence: Sequence, position: int) -> bool:
        known = len(sequence.tokens)
        is_newest = position >= max(known - self._block, len(sequence.request.prompt))
        wanted = is_newest or position % self._interval == 0 or position in self._marks[sequence].anchors
        return wanted and not (position <= known and self._find(sequence, position))

    def _publish(self, sequence: Sequence, position: int) -> None:
        marks, snapshot = self._marks[sequence], sequence.saves.pop(position)
        self.pool.publish(snapshot, self._digest(sequence, position))
        self.pool.release([snapshot])
        self.pool.forget(self._find(sequence, marks.newest))
        marks.newest = 0
        if position % self._interval == 0 and position not in marks.anchors:
            marks.regular.append(position)
            if len(marks.regular) > 2:
                self.pool.evict_first(self._find(sequence, marks.regular.popleft()))
        elif position not in marks.anchors:
            marks.newest = position
        self._refresh(sequence, marks)

    def _refresh(self, sequence: Sequence, marks: _Marks) -> None:
        """Or a long reply would outlast the snapshots that its next turn needs."""
        for position in (*marks.regular, *sorted(marks.anchors)):
            self.pool.release(self.pool.acquire(self._find(sequence, position), 0) or [])

    def _hold(self, sequence: Sequence, position: int) -> int | None:
        held = self.pool.acquire(self._find(sequence, position), 0)
        return held[0] if held else None

    def _unload(self, sequence: Sequence) -> None:
        if sequence.load is not None:
            self.pool.release([sequence.load])
        sequence.load = None

    def _find(self, sequence: Sequence, position: int) -> list[int]:
        return self.pool.cached_prefix([self._digest(sequence, position)]) if position > 0 else []

    def _digest(self, sequence: Sequence, position: int) -> bytes:
        return self._placement.hashes(sequence, position // self._block - 1, position // self._block)[0]

    def _prompt_end(self, sequence: Sequence) -> int:
        """The furthest that a hit on the same prompt goes, since its last token must be computed."""
        return self._floor(len(sequence.request.prompt) - 1)

    def _floor(self, tokens: int) -> int:
        return tokens // self._block * self._block
