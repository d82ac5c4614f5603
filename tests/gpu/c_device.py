"""The kernels' C interface on torch's memory, so that the real runner works where Paddle is missing."""

import ctypes
import itertools
import os
import subprocess
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

CUSTOM_OPS = Path(__file__).parents[2] / "custom_ops"


class Argument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("rows", ctypes.c_int64),
        ("row_bytes", ctypes.c_int64),
        ("value", ctypes.c_double),
    )


def to_argument(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value.ctypes.data
        return Argument(address, len(value), value.nbytes // max(len(value), 1), 0)
    return Argument(None, -1, 0, value)


def names(function):
    function.restype = ctypes.c_char_p
    return [name.decode() for name in itertools.takewhile(bool, map(function, itertools.count()))]


@cache
def load_library(name):
    path = f"../.venv/kernels/{name}.so"
    subprocess.run(
        ["make", "--silent", f"-j{len(os.sched_getaffinity(0))}", path], cwd=CUSTOM_OPS, check=True
    )
    library = ctypes.CDLL(CUSTOM_OPS / path)
    library.fd_run.restype = ctypes.c_char_p
    return library


class CDevice:
    """`name` is "cuda", "emulated", or a CPU target."""

    def __init__(self, name):
        self._library = load_library("cuda" if name == "cuda" else "emulated")
        self.target = "cuda" if name == "emulated" else name
        self.place = "cuda" if name == "cuda" else "cpu"
        self._stream = ctypes.c_void_p()
        if name == "cuda":
            if torch.cuda.current_stream() == torch.cuda.default_stream():
                torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
            self._stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        self._target = names(self._library.fd_target_name).index(self.target)
        ops = names(self._library.fd_op_name)
        self.kernels = SimpleNamespace(**{op: partial(self._run, index) for index, op in enumerate(ops)})

    def empty(self, rows, row_bytes):
        """Filled with NaN, so that a kernel cannot get away with reading what nothing wrote."""
        return torch.full((rows, row_bytes), 255, dtype=torch.uint8, device=self.place)

    def _run(self, op, *values):
        arguments, result = (Argument * len(values))(*map(to_argument, values)), ctypes.c_int64()
        error = self._library.fd_run(
            self._target, self._stream, op, arguments, len(values), ctypes.byref(result)
        )
        if error:
            raise ValueError(error.decode())
        return result.value
