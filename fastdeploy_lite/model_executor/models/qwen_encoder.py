"""Qwen3.5's image encoder: learned positions stretched over the image, a transformer, and a merging MLP."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.grid_transformer import NAMES, GridTransformer, patch_grid
from fastdeploy_lite.model_executor.models.vision import Linear, one_sequence
from fastdeploy_lite.model_executor.models.vision_config import QwenVision
from fastdeploy_lite.model_executor.models.weights import Tensors
from fastdeploy_lite.model_executor.ops.interface import Gelu, Ops
from fastdeploy_lite.request import Tile

TOWERS = ("model.visual", "visual", "model.language_model.visual")
QWEN_NAMES = NAMES._replace(final_norm="merger.norm", widen="mlp.linear_fc1", narrow="mlp.linear_fc2")


def _stretched(values: NDArray[np.float32], length: int) -> NDArray[np.float32]:
    """Along the first of three axes, linearly, with both ends kept."""
    points = np.linspace(0, len(values) - 1, length)
    below, above = np.floor(points).astype(int), np.ceil(points).astype(int)
    share = (points - below).astype(np.float32)[:, None, None]
    return np.asarray(values[below] * (1 - share) + values[above] * share, np.float32)


class QwenEncoder:
    def __init__(
        self, config: QwenVision, text_width: int, checkpoint: Checkpoint, ops_for: Callable[[int], Ops]
    ) -> None:
        self._config = config
        tower = Tensors.find(checkpoint, TOWERS, "pos_embed.weight")
        width, patch = config.hidden_size, config.patch_size
        patches = tower.convolution("patch_embed.proj", width, 3, config.temporal_patch_size, patch, patch)
        self._transformer = GridTransformer(config, ops_for, tower, QWEN_NAMES, Gelu.TANH, patches)
        side = math.isqrt(config.num_position_embeddings)
        positions = tower.vector("pos_embed.weight", side * side, width).reshape(side, side, width)
        self._start = positions + tower.vector("patch_embed.proj.bias", width)

        self._ops = ops = ops_for(config.most_tokens)
        joined = width * config.scale_factor**2
        self._mix = Linear.load(ops, tower, joined, joined, "merger.linear_fc1")
        self._output = Linear.load(ops, tower, text_width, joined, "merger.linear_fc2")

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        ops, tokens = self._ops, tile.end - tile.start
        y, x = patch_grid(self._config, tile)
        rows = _stretched(self._start, y[-1] + 1)
        start = _stretched(rows.swapaxes(0, 1), x[-1] + 1)[x, y]
        batch, joined = one_sequence(ops, tokens), self._transformer.forward(tile, start)
        return ops.read(self._output.apply(ops, batch, self._mix.apply(ops, batch, joined, Gelu.ERF)), tokens)
