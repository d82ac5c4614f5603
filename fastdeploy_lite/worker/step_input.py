"""A step's rows, picks, places, states and block lists, in one buffer that reaches the device in one copy."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.places import places_of
from fastdeploy_lite.model_executor.models.vision_config import Placed
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Device, Records
from fastdeploy_lite.model_executor.ops.interface import Axis, Batch
from fastdeploy_lite.model_executor.ops.layout import NO_SNAPSHOT
from fastdeploy_lite.request import Request
from fastdeploy_lite.step import Span


class Limits(NamedTuple):
    """What a step's indices must stay within."""

    vocabulary: int
    block_size: int
    cache_blocks: int
    slots: int
    max_length: int
    snapshots: int
    pending: int


class StepInput:
    def __init__(
        self,
        device: Device,
        max_picks: int,
        max_rows: int,
        max_blocks: int,
        placed: Placed | None = None,
        states: int = 0,
    ) -> None:
        """`placed` is for a model whose rows have places, and `states` for one with recurrent layers."""
        per_row = [layout.ROW, *[layout.PLACE] * bool(placed), *[layout.STATE_ROW] * bool(states)]
        parts = [
            (layout.PICK, max_picks),
            *((dtype, max_rows) for dtype in per_row),
            (layout.INDEX, max_blocks),
        ]
        self._placed, self._states = placed, states
        self.first_rows: list[int] = []  # of each span
        self.limits: Limits | None = None  # for a device whose ops cannot check their own indices
        self._kernels = device.kernels
        self._host = np.empty(sum(dtype.itemsize * size for dtype, size in parts), np.uint8)
        self._buffer = device.empty(1, len(self._host))
        records: list[Records] = []
        staging: list[NDArray[Any]] = []
        start = 0
        for dtype, size in parts:
            self._blocks_start, end = start, start + dtype.itemsize * size
            view = self._buffer[0, start:end].reshape([size, dtype.itemsize])
            records.append(Records(device, dtype, size, view))
            staging.append(self._host[start:end].view(dtype))
            start = end
        self._places: Records | None = None
        if placed:
            self._places, self._host_places = records.pop(2), staging.pop(2)
        self._state_rows: Records | None = None
        if states:
            self._state_rows, self._host_states = records.pop(2), staging.pop(2)
        self.picks, self._rows, self._blocks = records
        self._host_picks, self._host_rows, self._host_blocks = staging
        self._staging = [staged.view(layout.INDEX) for staged in staging]

    def stage(self, spans: list[Span], requests: Mapping[int, Request]) -> Batch:
        """On the host. `requests` are by slot."""
        picks, rows, blocks = array("i"), array("i"), array("i")  # flat, since NumPy is slow to read tuples
        self.first_rows.clear()
        row = 0
        for span in spans:
            self.first_rows.append(row)
            first_pick, first_block = span.start + len(span.tokens) - span.picks, len(blocks)
            for position, token in enumerate(span.tokens, span.start):
                rows.extend((token, position, first_block))
                if position >= first_pick:
                    picks.extend((row, span.slot, position + 1))
                row += 1
            blocks.frombytes(span.blocks)
        for staged, values in zip(self._staging, (picks, rows, blocks), strict=True):
            staged[: len(values)] = values
        self.picks.count, self._rows.count, self._blocks.count = (
            len(picks) * picks.itemsize // layout.PICK.itemsize,
            row,
            len(blocks),
        )
        if self._state_rows:
            self._stage_states(spans)
            self._state_rows.count = row
        self._check()
        has_vision = self._stage_places(spans, requests) if self._placed else False
        lone_rows = row
        if self.picks.count < row:
            lone_rows = sum(1 for _ in takewhile(lambda span: len(span.tokens) == 1, spans))
        return Batch(self._rows, self._blocks, lone_rows, self._places, has_vision, self._state_rows)

    def advance(self, spans: list[Span]) -> None:
        """Moves each staged span, which is one row of text, a position on. `upload` is given their tokens."""
        self._host_rows["position"][: len(spans)] += 1
        self._host_picks["length"][: len(spans)] += 1
        for axis in Axis if self._placed else ():
            self._host_places[axis.name.lower()][: len(spans)] += 1
        if self._states:
            states = self._host_states[: len(spans)]
            states["settled"] += 1
            states["save"] = [(span.saves or {}).get(span.end + 1, NO_SNAPSHOT) for span in spans]
        self._check()

    def upload(self, tokens: Sequence[int] = ()) -> None:
        if tokens:
            self._host_rows["token"][: len(tokens)] = tokens
        end = self._blocks_start + self._host_blocks.itemsize * self._blocks.count
        self._kernels.upload(self._host[:end], self._buffer, 0)

    def _check(self) -> None:
        if limits := self.limits:
            recurrent = (
                (self._states, limits.snapshots, limits.pending, self._host_states) if self._states else ()
            )
            self._kernels.check_step(
                *(limits.vocabulary, limits.block_size, limits.cache_blocks, limits.slots, limits.max_length),
                *(self.picks.count, self._host_picks),
                *(self._rows.count, self._host_rows),
                *(self._blocks.count, self._host_blocks),
                *recurrent,
            )

    def _stage_states(self, spans: list[Span]) -> None:
        rows = array("i")
        for span, first_row in zip(spans, self.first_rows, strict=True):
            state = span.slot % self._states  # only a GPU's trial step has fewer states than slots
            load = NO_SNAPSHOT if span.load is None else span.load
            rows += array("i", (state, span.settled, load, NO_SNAPSHOT)) * len(span.tokens)
            for end, snapshot in span.saves.items() if span.saves else ():
                if span.start < end <= span.end:
                    rows[4 * (first_row + end - span.start) - 1] = snapshot
        self._host_states.view(layout.INDEX)[: len(rows)] = rows

    def _stage_places(self, spans: list[Span], requests: Mapping[int, Request]) -> bool:
        """Returns whether any is part of an image."""
        assert self._placed and self._places
        places = []
        for span in spans:
            places += places_of(self._placed, span.tokens, requests[span.slot].tiles, span.start)
        self._host_places[: len(places)], self._places.count = places, len(places)
        return any(vision for _, _, _, vision in places)
