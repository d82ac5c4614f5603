"""A vision transformer with 2-D RoPE, over an image of any shape."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.rope import plain_frequencies
from fastdeploy_lite.model_executor.models.vision import Names, VisionTransformer, normalized, one_sequence
from fastdeploy_lite.model_executor.models.vision_config import Placed
from fastdeploy_lite.model_executor.models.weights import Tensors
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Bf16, Records
from fastdeploy_lite.model_executor.ops.interface import Activation, Axis, Gelu, Ops, with_places
from fastdeploy_lite.request import Tile

NAMES = Names(
    final_norm="ln",
    layers="blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp_norm="norm2",
)


def patch_grid(config: Placed, tile: Tile) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Each patch's y and x. A tile's pixels are [token][patch in it][channel][y][x]."""
    scale = config.scale_factor
    row, column, y, x = np.indices((*config.token_grid(tile.size), scale, scale)).reshape(4, -1)
    return row * scale + y, column * scale + x


class GridTransformer:
    def __init__(
        self,
        config: Placed,
        ops_for: Callable[[int], Ops],
        tensors: Tensors,
        names: Names,
        gelu: Gelu,
        patches: Bf16,
    ) -> None:
        """`patches` embeds [channel][frame][y][x], of one frame or more. A still image is every frame."""
        most_patches = config.most_tokens * config.scale_factor**2
        self._config, self._frames = config, patches.shape[1] // (3 * config.patch_size**2)
        self._ops = ops = ops_for(most_patches)
        self._patches = ops.weight(patches)
        self._transformer = VisionTransformer(config, ops, tensors, names, gelu, most_patches)

        frequencies = plain_frequencies(config.rope_theta, config.head_dim // 2)
        axes = np.repeat([Axis.Y, Axis.X], len(frequencies)).astype(layout.INDEX)
        padding = (0, (config.padded_head_dim - config.head_dim) // 2)
        self._frequencies = ops.vector(np.pad(np.tile(frequencies, 2), padding))
        self._axes = Records.of(ops.device, np.pad(axes, padding))
        # Attention divides by the root of the padded size. Longer queries and keys make up for that.
        self._magnitude = (config.padded_head_dim / config.head_dim) ** 0.25

    def forward(self, tile: Tile, start: NDArray[np.float32] | None = None) -> Activation:
        """Returns each token's patches, joined. `start` is added to their embeddings."""
        ops, config = self._ops, self._config
        places = [(0, y, x, 1) for y, x in zip(*patch_grid(config, tile), strict=True)]
        count = len(places)
        batch = with_places(ops.device, one_sequence(ops, count), places)
        pixels = normalized(config, np.frombuffer(tile.pixels, np.uint8).reshape(count, -1))
        patches = ops.activation(np.tile(pixels.reshape(count, 3, -1), self._frames).reshape(count, -1))
        if start is None:
            start = np.zeros((count, config.hidden_size), np.float32)
        hidden = ops.add_projection(batch, ops.activation(start), patches, self._patches)
        shape = self._transformer.shape
        rotation = ops.rotation(batch, shape, self._frequencies, self._magnitude, self._axes)
        return self._transformer.forward(batch, hidden, rotation)
