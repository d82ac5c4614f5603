"""A step's rows, picks and block lists, in one buffer, so that a step makes one copy to the device."""

from array import array
from itertools import repeat, takewhile

import numpy as np

from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Device, Records
from fastdeploy_lite.model_executor.ops.interface import Batch
from fastdeploy_lite.sequence import Chunk


class StepInput:
    def __init__(self, device: Device, max_picks: int, max_rows: int, max_blocks: int) -> None:
        parts = [(layout.PICK, max_picks), (layout.ROW, max_rows), (layout.INDEX, max_blocks)]
        self._kernels = device.kernels
        self._host = np.empty(sum(dtype.itemsize * count for dtype, count in parts), np.uint8)
        self._buffer = device.empty(1, len(self._host))
        records, staging, start = [], [], 0
        for dtype, count in parts:
            self._blocks_start, end = start, start + dtype.itemsize * count
            view = self._buffer[0, start:end].reshape([count, dtype.itemsize])
            records.append(Records(device, dtype, count, view))
            staging.append(self._host[start:end].view(dtype))
            start = end
        self.picks, self._rows, self._blocks = records
        self._staging = staging

    def write(self, chunks: list[Chunk]) -> Batch:
        picks: list[tuple[int, int, int]] = []
        rows: list[tuple[int, int, int]] = []
        blocks = array("i")
        for chunk in chunks:
            sequence, start, end, _ = chunk
            rows += zip(sequence.tokens[start:end], range(start, end), repeat(len(blocks)))
            blocks += sequence.blocks
            if chunk.samples:
                picks.append((len(rows) - 1, sequence.slot, end))
        host_picks, host_rows, host_blocks = self._staging
        host_picks[: len(picks)], host_rows[: len(rows)], host_blocks[: len(blocks)] = picks, rows, blocks
        self.picks.count, self._rows.count, self._blocks.count = len(picks), len(rows), len(blocks)
        self._kernels.upload(
            self._host[: self._blocks_start + blocks.itemsize * len(blocks)], self._buffer, 0
        )
        lone_rows = sum(1 for _ in takewhile(lambda chunk: chunk.end - chunk.start == 1, chunks))
        return Batch(self._rows, self._blocks, lone_rows)
