"""Memory on a device, and the kernels that work on it. Nothing here knows the framework."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

GPU_TARGET = "cuda"

Buffer = Any  # a device array of [rows, bytes in a row], which can be sliced and reshaped in place
Bf16 = NDArray[np.uint16]  # NumPy has no bf16, so these are its bits


def widen(bits: Bf16) -> NDArray[np.float32]:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def narrow(values: NDArray[np.float32]) -> Bf16:
    """To the nearest, ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


class Device(Protocol):
    target: str
    kernels: Any
    """Has a function for each op in custom_ops/common/ops.h, which takes buffers, arrays and numbers."""

    def empty(self, rows: int, row_bytes: int) -> Buffer: ...


class Records:
    """A device array whose address never changes, and how much of it was last written."""

    def __init__(self, device: Device, dtype: np.dtype[Any], capacity: int, buffer: Buffer = None) -> None:
        self._kernels = device.kernels
        self._dtype = dtype
        self.buffer = device.empty(capacity, dtype.itemsize) if buffer is None else buffer
        self.count = 0

    @classmethod
    def of(cls, device: Device, values: NDArray[Any]) -> "Records":
        records = cls(device, np.dtype((values.dtype, values.shape[1:])), len(values))
        return records.write(values)

    def write(self, values: NDArray[Any], at: int = 0) -> "Records":
        self._kernels.upload(values, self.buffer, at)
        self.count = at + len(values)
        return self

    def read(self, count: int | None = None) -> NDArray[Any]:
        values = np.empty(self.count if count is None else count, self._dtype)
        self._kernels.download(self.buffer, values)
        return values
