"""A constraint that is ready to be followed, and the time that it may take from the step loop."""

import time

from fastdeploy_lite.model_executor.guided_decoding.readers import strings
from fastdeploy_lite.model_executor.guided_decoding.readers.bare_text import BareText
from fastdeploy_lite.model_executor.guided_decoding.readers.frames import compile_frame, frame_start
from fastdeploy_lite.model_executor.guided_decoding.readers.json_text import json_start
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position
from fastdeploy_lite.model_executor.guided_decoding.readers.tagged_arguments import tagged_start
from fastdeploy_lite.model_executor.guided_decoding.tables import Places, Tables

# All the replies under one grammar share an allowance, and sit out steps when it is spent.
BURST_SECONDS = 0.015
SHARE_OF_TIME = 0.5
FREE_SECONDS = 0.0001  # of each piece of work, so that a large batch of quick ones is never held back
DECODED_GROWTH = 20  # Python's objects over their encoding


class Grammar:
    def __init__(self, tables: Tables) -> None:
        self._places, self._parts = Places(tables.places), tables.parts
        self._frame = compile_frame(tables.frame, len(tables.parts)) if tables.frame else None
        self.bytes = DECODED_GROWTH * sum(map(len, tables.places))
        self.bytes += self._frame.memory_size_bytes if self._frame else 0
        self._free_at = 0.0

    def start(self) -> Position:
        if self._frame:
            return frame_start(self._frame, len(self._parts), self._part_start)
        return self._part_start(0)

    @property
    def has_time(self) -> bool:
        return self._free_at < time.perf_counter() + BURST_SECONDS / SHARE_OF_TIME

    def charge(self, seconds: float) -> None:
        if seconds > FREE_SECONDS:
            started = time.perf_counter() - seconds
            self._free_at = max(self._free_at, started) + (seconds - FREE_SECONDS) / SHARE_OF_TIME

    def _part_start(self, index: int) -> Position:
        part = self._parts[index]
        if part.is_json:
            start = json_start(self._places, part.place, spaced=not self._frame)
            return tagged_start(start, part.tags) if part.tags else start
        return BareText(strings.begin(*self._places[part.place]))  # type: ignore[arg-type]
