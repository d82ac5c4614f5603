"""What speculation has measured so far: the cost of a pass, and how often each kind of guess is right."""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass

# Contexts grow and neighbours come and go, so a cost is forgotten after this many steps, and tried again.
FRESH_STEPS = 64
# A cost follows each timing by this share, and no one delay raises it by more than half that.
FOLLOWING = 0.25
REMEMBERED_GUESSES = 200
PRIOR_GUESSES = 4
# In steps without drafts: what drafting may lose in each, what it may have in hand, and what it starts with.
ALLOWANCE, MOST_SAVED, STAKE = 0.01, 16, 1.5


@dataclass(slots=True)
class _Timing:
    seconds: float = 0
    step: int = -FRESH_STEPS
    passes: int = 0


class Curve(list[tuple[int, float]]):
    """Sizes of pass, in rising order, with their seconds."""

    def has(self, rows: int) -> bool:
        return any(size == rows for size, _ in self)

    def covers(self, rows: int) -> bool:
        return bool(self) and rows <= self[-1][0]

    def seconds(self, rows: int) -> float:
        """Optimistic about what has not been timed, so that it comes to be."""
        if not self:
            return 0
        above = bisect_left(self, (rows, 0))
        if above < len(self):
            (left, low), (right, high) = self[above - 1] if above else (0, 0.0), self[above]
            return low + (high - low) * (rows - left) / (right - left)
        # The step up from the smallest pass may be a change of kernel, and say nothing of later rows.
        (left, low), (right, high) = self[min(1, len(self) - 1)], self[-1]
        return high + max(high - low, 0) * (rows - right) / max(right - left, 1)


class PassCosts:
    """The seconds that a pass through a model takes, by its number of rows."""

    def __init__(self, warm_up: int) -> None:
        """The first `warm_up` passes of each size are not typical."""
        self._warm_up = warm_up
        self._timings: dict[int, _Timing] = {}

    def record(self, rows: int, seconds: float, step: int) -> None:
        timing = self._timings.setdefault(rows, _Timing())
        timing.passes += 1
        if timing.passes > self._warm_up:
            if step - timing.step < FRESH_STEPS:
                seconds = timing.seconds + FOLLOWING * min(seconds - timing.seconds, timing.seconds / 2)
            timing.seconds, timing.step = seconds, step

    def known(self, step: int) -> Curve:
        timings = sorted(self._timings.items())
        return Curve([(rows, each.seconds) for rows, each in timings if step - each.step < FRESH_STEPS])


class HitRates:
    """The chance that a guess of each kind is right, given that those before it were."""

    def __init__(self) -> None:
        self._rates: dict[Hashable, tuple[float, int]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._rates.get(kind, (prior, 0))[0]

    def record(self, kind: Hashable, prior: float, hit: bool) -> None:
        rate, count = self._rates.get(kind, (prior, PRIOR_GUESSES))
        count = min(count + 1, REMEMBERED_GUESSES)
        self._rates[kind] = rate + (hit - rate) / count, count


class Ledger:
    """What drafting has really saved, all its work included. Estimates can be wrong; this bounds the loss."""

    def __init__(self) -> None:
        self._balance: float = STAKE
        self._failed_size = 0  # while resting, the batch's size when the balance ran out

    def allows(self, batch_size: int) -> bool:
        """Call once a step. A rest lasts until there is a new stake, or the batch is much smaller."""
        self._balance = min(self._balance + ALLOWANCE, MOST_SAVED)
        if self._failed_size and (self._balance >= STAKE or 2 * batch_size <= self._failed_size):
            self._balance, self._failed_size = STAKE, 0
        return not self._failed_size

    def record(self, batch_size: int, saved_steps: float) -> None:
        self._balance += max(saved_steps, -1)  # any more is a stall that had another cause
        if self._balance < 0:
            self._failed_size = batch_size
