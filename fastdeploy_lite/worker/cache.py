"""The keys and values of every block, and their copying for a hand-over."""

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Device


class Cache:
    def __init__(self, device: Device, decoder: Decoder, blocks: int, cache_kind: bytes = b"") -> None:
        self._kernels = device.kernels
        self.layers = decoder.new_caches(blocks)
        self.blocks = blocks
        self.block_bytes = decoder.shape.block_bytes * len(self.layers)
        self.cache_kind = cache_kind

    def copy_blocks(self, blocks: list[int], host: NDArray[np.uint8], *, to_device: bool) -> None:
        """`host` is [layer][block]. Safe beside a step that does not write these blocks."""
        if blocks:
            ids, layers = np.array(blocks, layout.INDEX), host.reshape(len(self.layers), -1)
            self._kernels.copy_blocks(ids, layers, to_device, *self.layers)
