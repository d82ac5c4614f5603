"""Whether the characters so far can still become a string of a shape. They come already unescaped."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from os.path import commonprefix
from typing import Any

from msgspec import Struct

from fastdeploy_lite.model_executor.guided_decoding.readers.position import ALL_BYTES, ByteSet, byte_set
from fastdeploy_lite.model_executor.guided_decoding.tables import ANY, NO_LIMIT, Ranges, Text, Words


class Listed(Struct, eq=False, gc=False):
    """The words that begin with the text so far."""

    words: tuple[str, ...]  # sorted

    def after(self, text: str, added: str) -> "Listed | None":
        """`text` ends with `added`."""
        if len(self.words) == 1:
            return self if self.words[0].startswith(text) else None
        first = bisect_left(self.words, text)
        end = bisect_right(self.words, text, first, key=itemgetter(slice(len(text))))
        return Listed(self.words[first:end]) if first < end else None

    def is_finished(self, text: str) -> bool:
        return self.words[0] == text

    def takes_any(self, text: str, start: int, end: int) -> bool:
        """Whether a character in that range may come next."""
        index = bisect_left(self.words, text + chr(start))
        return index < len(self.words) and ord(self.words[index][len(text)]) < end

    def first_bytes(self, text: str) -> ByteSet:
        return byte_set(
            each.encode()[0] for each in {word[len(text) : len(text) + 1] for word in self.words} if each
        )

    def room(self, text: str) -> int:
        return NO_LIMIT

    def certain(self, text: str) -> str:
        return commonprefix([self.words[0], self.words[-1]])[len(text) :]  # noqa: RUF071


class Patterned(Struct, eq=False, gc=False):
    shape: Text
    states: Iterable[int]
    rivals: tuple[str, ...]  # that it must not equal, and that begin with the text so far

    def after(self, text: str, added: str) -> "Patterned | None":
        if not (self.shape.automaton or self.rivals):
            return self if len(text) <= self.shape.most else None
        moved = self._moved(text, added)
        return moved if moved and moved.can_finish(text) else None

    def is_finished(self, text: str) -> bool:
        automaton = self.shape.automaton
        ended = not automaton or not all(automaton.shortest[state] for state in self.states)
        return ended and len(text) >= self.shape.least and text not in self.rivals

    def can_finish(self, text: str) -> bool:
        return not self.rivals or self.is_finished(text) or self.takes_any(text, 0, ANY[-1])

    def takes_any(self, text: str, start: int, end: int) -> bool:
        pending = [(self, text, start, end)]
        while pending:
            spelling, text, start, end = pending.pop()
            taken = {ord(rival[len(text)]) for rival in spelling.rivals if rival != text}
            for ranges in spelling._next_classes(text):
                for index in range(bisect_right(ranges, start) & ~1, bisect_left(ranges, end), 2):
                    if not taken.issuperset(range(max(ranges[index], start), min(ranges[index + 1], end))):
                        return True
            for code in taken:
                longer = text + chr(code)
                if start <= code < end and (moved := spelling._moved(longer, chr(code))):
                    if moved.is_finished(longer):
                        return True
                    pending.append((moved, longer, 0, ANY[-1]))
        return False

    def first_bytes(self, text: str) -> ByteSet:
        found = 0
        for ranges in self._next_classes(text):
            found |= _first_bytes(ranges)
        return found

    def room(self, text: str) -> int:
        return self.shape.most - len(text)

    def certain(self, text: str) -> str:
        return ""

    def _moved(self, text: str, added: str) -> "Patterned | None":
        shape, states, room = self.shape, self.states, self.shape.most - len(text)
        if automaton := shape.automaton:
            edges, classes = automaton.edges, shape.classes
            for code in map(ord, added):
                states = {
                    to
                    for state in states
                    for label, to in edges[state]
                    if bisect_right(classes[label], code) & 1
                }
            states = [state for state in states if automaton.shortest[state] <= room]
        if room < 0 or not states:
            return None
        return Patterned(shape, states, tuple(rival for rival in self.rivals if rival.startswith(text)))

    def _next_classes(self, text: str) -> list[Ranges]:
        shape, room = self.shape, self.room(text)
        if not (automaton := shape.automaton):
            return [ANY] if room else []
        edges = (edge for state in self.states for edge in automaton.edges[state])
        return [
            shape.classes[label] for label in {label for label, to in edges if automaton.shortest[to] < room}
        ]


Spelling = Listed | Patterned


def begin(shape: Words | Text, excluded: Iterable[Any] = ()) -> Spelling | None:
    rivals = {each for each in excluded if isinstance(each, str)} if excluded else ()
    if isinstance(shape, Words):
        words = tuple(word for word in shape.words if word not in rivals) if rivals else shape.words
        return Listed(words) if words else None
    spelling = Patterned(shape, (0,), tuple(rivals))
    return spelling if spelling.can_finish("") else None


def holds(shape: Words | Text, text: str) -> bool:
    spelling = begin(shape)
    spelling = spelling and spelling.after(text, text)
    return spelling is not None and spelling.is_finished(text)


@lru_cache(1024)
def _first_bytes(ranges: Ranges) -> ByteSet:
    found = 0
    for start, end in zip(ranges[::2], ranges[1::2], strict=True):
        first, last = chr(start).encode()[0], chr(end - 1).encode()[0]
        found |= ALL_BYTES >> 255 - last >> first << first
    return found
