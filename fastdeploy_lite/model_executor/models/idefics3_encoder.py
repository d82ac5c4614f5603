"""Idefics3's image encoder: a SigLIP transformer over one tile, and a projection into the decoder."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.vision import Names, VisionTransformer, normalized, one_sequence
from fastdeploy_lite.model_executor.models.vision_config import Idefics3Vision
from fastdeploy_lite.model_executor.models.weights import Tensors
from fastdeploy_lite.model_executor.ops.interface import Gelu, Ops
from fastdeploy_lite.request import Tile

PREFIX = "model.vision_model"
NAMES = Names(
    final_norm="post_layernorm",
    layers="encoder.layers",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp_norm="layer_norm2",
)


class Idefics3Encoder:
    def __init__(
        self, config: Idefics3Vision, text_width: int, checkpoint: Checkpoint, ops_for: Callable[[int], Ops]
    ) -> None:
        self._config = config
        self._ops = ops = ops_for(config.patches)
        width, patch = config.hidden_size, config.patch_size
        self._batch, self._merged = one_sequence(ops, config.patches), one_sequence(ops, config.tile_tokens)

        # Attention does not mind the patches' order. In this one, those that merge into a token are adjacent.
        side, scale = config.image_size // patch, config.scale_factor
        self._order = np.arange(side * side).reshape(side // scale, scale, -1, scale).swapaxes(1, 2).ravel()
        name = f"{PREFIX}.embeddings"
        self._patches = ops.weight(
            checkpoint.bf16(f"{name}.patch_embedding.weight", width, 3, patch, patch).reshape(width, -1)
        )
        positions = checkpoint.floats(f"{name}.position_embedding.weight", config.patches, width)
        self._start = positions[self._order] + checkpoint.floats(f"{name}.patch_embedding.bias", width)
        self._transformer = VisionTransformer(
            config, ops, Tensors(checkpoint, PREFIX), NAMES, Gelu.TANH, config.patches
        )
        self._connector = ops.weight(
            checkpoint.bf16("model.connector.modality_projection.proj.weight", text_width, width * scale**2)
        )
        self._hidden = ops.activation(self._start)
        self._pixels = ops.activation(np.zeros((config.patches, 3 * patch * patch), np.float32))

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        ops, batch, config = self._ops, self._batch, self._config
        side, patch = config.image_size // config.patch_size, config.patch_size
        grid = np.frombuffer(tile.pixels, np.uint8).reshape(3, side, patch, side, patch)
        ordered = grid.transpose(1, 3, 0, 2, 4).reshape(config.patches, -1)[self._order]
        patches = ops.overwrite(self._pixels, 0, normalized(config, ordered))
        hidden = ops.add_projection(
            batch, ops.overwrite(self._hidden, 0, self._start), patches, self._patches
        )
        merged = self._transformer.forward(batch, hidden)
        return ops.read(ops.project(self._merged, merged, self._connector), config.tile_tokens)
