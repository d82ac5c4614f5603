"""What every layer keeps of past tokens, and its copying for a hand-over."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.ops import interface, layout
from fastdeploy_lite.model_executor.ops.device import Buffer, Device


class BlockCopier:
    """A block is its keys and values in every layer. Safe beside a step that does not write these blocks."""

    def __init__(self, device: Device, buffers: list[Buffer], cache_kind: bytes) -> None:
        self._kernels = device.kernels
        self._groups = [list(group) for _, group in groupby(buffers, lambda buffer: buffer.shape[1])]
        self.block_bytes: int = sum(buffer.shape[1] for buffer in buffers)
        self.cache_kind = cache_kind

    def copy_blocks(self, blocks: list[int], host: NDArray[np.uint8], *, to_device: bool) -> None:
        """`host` is [layer][block]."""
        ids = np.array(blocks, layout.INDEX)
        for group in self._groups if blocks else ():
            part, host = np.split(host, [len(group) * len(blocks) * group[0].shape[1]])
            self._kernels.copy_blocks(ids, part.reshape(len(group), -1), to_device, *group)


class SnapshotCopier:
    """A snapshot is too large for one message, so each of its layers travels as a block."""

    def __init__(self, device: Device, buffers: list[Buffer], cache_kind: bytes) -> None:
        self._layers = [BlockCopier(device, [buffer], cache_kind) for buffer in buffers]
        self.block_bytes = self._layers[0].block_bytes
        self.cache_kind = cache_kind + b"snapshots"

    def blocks_of(self, digest: bytes, snapshot: int) -> dict[bytes, int]:
        """By their names."""
        layers = len(self._layers)
        return {digest + b"%d" % layer: snapshot * layers + layer for layer in range(layers)}

    def copy_blocks(self, blocks: list[int], host: NDArray[np.uint8], *, to_device: bool) -> None:
        for block, part in zip(blocks, host.reshape(-1, self.block_bytes), strict=True):
            snapshot, layer = divmod(block, len(self._layers))
            self._layers[layer].copy_blocks([snapshot], part, to_device=to_device)


class Cache:
    def __init__(
        self, device: Device, layers: list[interface.Cache], size: CacheSize, kind: bytes = b""
    ) -> None:
        self.layers, self.size = layers, size
        snapshots = [layer.snapshots for layer in layers if isinstance(layer, interface.States)]
        paged = [layer for layer in layers if not isinstance(layer, interface.States)]
        self.blocks = BlockCopier(device, paged, kind)
        self.snapshots = SnapshotCopier(device, snapshots, kind) if snapshots else None
