"""Responses that have ended, in memory that is bounded in size and age."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

# What Python spends on an entry, and on each of its texts, beyond their length.
ENTRY_BYTES = 512
TEXT_BYTES = 64


class Stored(NamedTuple):
    """As JSON, whose size is exact. Each has its whole conversation, so none depends on another."""

    response: bytes
    input: bytes  # the items that led to it, with commas between them
    output: dict[str, bytes]  # by id

    @property
    def size(self) -> int:
        texts = (self.response, self.input, *self.output, *self.output.values())
        return ENTRY_BYTES + sum(TEXT_BYTES + len(text) for text in texts)


class ResponseStore:
    """The one that has gone unused for longest goes first."""

    def __init__(self, most_bytes: int, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.most_bytes = most_bytes
        self._seconds = seconds
        self._clock = clock
        self._entries: OrderedDict[Hashable, tuple[float, int, Stored]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()  # requests are prepared in threads

    def put(self, key: Hashable, stored: Stored) -> bool:
        """False if it could not fit even alone."""
        if (size := stored.size) > self.most_bytes:
            return False
        with self._lock:
            self._remove(key)
            self._entries[key] = self._clock(), size, stored
            self._bytes += size
            self._trim()
        return True

    def get(self, key: Hashable) -> Stored | None:
        with self._lock:
            self._trim()
            if key not in self._entries:
                return None
            _, size, stored = self._entries.pop(key)
            self._entries[key] = self._clock(), size, stored
            return stored

    def delete(self, key: Hashable) -> bool:
        with self._lock:
            self._trim()
            return self._remove(key)

    def _remove(self, key: Hashable) -> bool:
        if entry := self._entries.pop(key, None):
            self._bytes -= entry[1]
        return entry is not None

    def _trim(self) -> None:
        while self._entries:
            key, (used, _, _) = next(iter(self._entries.items()))
            if self._bytes <= self.most_bytes and self._clock() - used < self._seconds:
                return
            self._remove(key)
