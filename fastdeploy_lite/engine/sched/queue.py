"""The requests that wait, in a line for each call."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from itertools import count

from fastdeploy_lite.sequence import Sequence

Call = tuple[int, int]


class Queue(Mapping[int, Sequence]):
    """By request. Only the first of each line can be admitted, and its wait counts from when it got there."""

    def __init__(self) -> None:
        self._sequences: dict[int, Sequence] = {}
        self._lines: dict[Call, OrderedDict[Sequence, None]] = {}
        self._turns = count(1)

    def __getitem__(self, request_id: int) -> Sequence:
        return self._sequences[request_id]

    def __iter__(self) -> Iterator[int]:
        firsts = sorted(self.firsts(), key=lambda first: first.turn)
        return (sequence.request.id for first in firsts for sequence in self._lines[first.call])

    def __len__(self) -> int:
        return len(self._sequences)

    def firsts(self) -> list[Sequence]:
        return [next(iter(line)) for line in self._lines.values()]

    def first_of(self, call: Call) -> Sequence | None:
        return next(iter(self._lines.get(call, ())), None)

    def add(self, sequence: Sequence, *, in_front: bool = False) -> None:
        """One that has no turn is given the last."""
        line = self._lines.setdefault(sequence.call, OrderedDict())
        line[sequence], self._sequences[sequence.request.id] = None, sequence
        line.move_to_end(sequence, last=not in_front)
        self._give_turn(sequence.call)

    def remove(self, sequence: Sequence) -> None:
        del self._lines[sequence.call][sequence], self._sequences[sequence.request.id]
        if not self._lines[sequence.call]:
            del self._lines[sequence.call]
        self._give_turn(sequence.call)

    def _give_turn(self, call: Call) -> None:
        if first := self.first_of(call):
            first.turn = first.turn or next(self._turns)
