"""Reads a safetensors checkpoint one tensor at a time, so loading needs little more memory than serving."""

import json
import math
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.checkpoint_json import read_json
from fastdeploy_lite.model_executor.ops.device import Bf16, narrow, widen

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
SAMPLE_BYTES = 8192
# Paddle stores bf16 as U16.
DTYPES = {"BF16": np.uint16, "U16": np.uint16, "F16": np.float16, "F32": np.float32}


class _Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def _weight_map(index: Path) -> dict[str, Path]:
    with startup_step(f"Cannot read {index}"):
        return {name: index.parent / file for name, file in read_json(index)["weight_map"].items()}


def weight_files(folder: Path) -> list[Path]:
    index = folder / INDEX
    return sorted(set(_weight_map(index).values())) if index.exists() else [folder / SINGLE_FILE]


def may_have_tensors(folder: Path, part: str) -> bool:
    """With this in their names. It needs no weights on disk, and leaves a broken file to `Checkpoint`."""
    if (index := folder / INDEX).exists():
        return any(part in name for name in _weight_map(index))
    try:
        with safe_open(folder / SINGLE_FILE, "np") as file:
            names = file.keys()
    except (OSError, SafetensorError):
        return True
    return any(part in name for name in names)


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._tensors: dict[str, _Stored] = {}
        self._versions: dict[Path, tuple[int, int, int]] = {}
        self.copies = False  # slower than a mapping, which kills the process if its file is overwritten
        self.bytes = 0  # as bf16
        self.on_read: Callable[[int], object] = lambda size: None
        for path in weight_files(folder):
            if not path.exists():
                raise StartupError(
                    f"The checkpoint lacks {path}. Only safetensors are read: see docs/models.md."
                )
            self._versions[path] = _version(path)
            # The library checks the file. It can only copy tensors out, and has no bf16 for NumPy.
            with (
                startup_step(f"The checkpoint is broken at {path}, which may need downloading again"),
                safe_open(path, "np"),
                path.open("rb") as file,
            ):
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                header.pop("__metadata__", None)
                for name, entry in header.items():
                    start, _ = entry["data_offsets"]
                    self._tensors[name] = _Stored(
                        path, entry["dtype"], tuple(entry["shape"]), file.tell() + start
                    )
                    self.bytes += 2 * math.prod(entry["shape"])

    def fingerprint(self) -> bytes:
        """From a sample of every tensor, so that two tunings of one model differ."""
        digest = sha256()
        for name, stored in sorted(self._tensors.items()):
            with stored.path.open("rb") as file:
                file.seek(stored.offset)
                digest.update(name.encode() + file.read(min(math.prod(stored.shape), SAMPLE_BYTES)))
        return digest.digest()

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def bf16(self, name: str, *shape: int) -> Bf16:
        """Other precisions are rounded."""
        tensor = self._view(name, shape)
        if tensor.dtype == np.uint16:
            return tensor
        rounded = np.empty(shape, np.uint16)
        for first in range(0, len(tensor), 256):
            rounded[first : first + 256] = narrow(tensor[first : first + 256].astype(np.float32))
        return rounded

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        tensor = self._view(name, shape)
        return widen(tensor) if tensor.dtype == np.uint16 else tensor.astype(np.float32)

    def _view(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A view of the file, which is unmapped when the view is dropped, unless it `copies`."""
        stored = self._tensors.get(name)
        if stored is None:
            raise StartupError(f"The checkpoint has no tensor {name}.")
        if stored.shape != shape:
            raise StartupError(
                f"The tensor {name} has shape {stored.shape}, but config.json implies {shape}."
            )
        if stored.dtype not in DTYPES:
            raise StartupError(
                f"The tensor {name} is {stored.dtype}; only BF16, F16 and F32 are implemented."
            )
        self.on_read(2 * math.prod(shape))
        kind = DTYPES[stored.dtype]
        copy = np.fromfile(stored.path, kind, math.prod(shape), offset=stored.offset) if self.copies else None
        if _version(stored.path) != self._versions[stored.path]:
            raise StartupError(f"{stored.path} was changed while it was being read.")
        return np.asarray(
            np.memmap(stored.path, kind, "r", stored.offset, shape) if copy is None else copy.reshape(shape)
        )
