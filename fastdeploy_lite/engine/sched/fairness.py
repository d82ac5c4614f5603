"""Whatever is scarce goes to the lowest `priority`, and then to the call that runs the fewest requests."""

from collections import Counter
from collections.abc import Iterable, Iterator

from fastdeploy_lite.engine.sched.queue import Call
from fastdeploy_lite.sequence import Sequence


class Shares(Counter[Call]):
    """How many requests each call has running."""

    def count(self, sequence: Sequence, change: int) -> None:
        self[sequence.call] += change
        if not self[sequence.call]:
            del self[sequence.call]

    def rank(self, sequence: Sequence) -> tuple[int, int]:
        """Lower is sooner. A request does not count against itself."""
        return sequence.request.priority, self[sequence.call] - (sequence.slot >= 0)

    def last_ranked(self, running: Iterable[Sequence]) -> Sequence:
        """Of equals, the newest. `running` is oldest first."""
        return max(reversed(list(running)), key=self.rank)

    def yielding_to(self, waiting: Sequence, running: Iterable[Sequence]) -> Iterator[Sequence]:
        """Those that must make way for it, each if those before it were not enough."""
        left, remaining = Shares(self), list(running)
        while remaining and left.rank(last := left.last_ranked(remaining)) > self.rank(waiting):
            if last.call == waiting.call:
                return
            yield last
            left.count(last, -1)
            remaining.remove(last)
