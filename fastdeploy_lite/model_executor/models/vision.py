"""Idefics3's image encoder: a SigLIP transformer over one tile, and a projection into the decoder."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import Vision
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Norm,
    Ops,
    Qkv,
    Vector,
    Weight,
    make_batch,
)
from fastdeploy_lite.request import Tile

PREFIX = "model.vision_model"
BLOCK_SIZE = 16
CACHE_BYTES = 128 * 2**20


class LayerNorm(NamedTuple):
    norm: Norm
    shift: Vector


class Linear(NamedTuple):
    weight: Weight
    bias: Vector


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: LayerNorm
    qkv: Qkv
    output: Linear
    mlp_norm: LayerNorm
    widen: Linear
    narrow: Linear


class ImageEncoder:
    def __init__(self, config: Vision, text_width: int, checkpoint: Checkpoint, ops: Ops) -> None:
        """`ops` must have room for a tile's patches."""
        self._config, self._checkpoint, self._ops = config, checkpoint, ops
        width, heads, patch = config.hidden_size, config.num_attention_heads, config.patch_size
        self._shape = AttentionShape(heads, heads, width // heads, BLOCK_SIZE)
        blocks = range(-(-config.patches // BLOCK_SIZE))
        self._batch = make_batch(ops.device, ([0] * config.patches, 0, blocks))
        self._merged = make_batch(ops.device, ([0] * config.tile_tokens, 0, blocks))
        self._keys_and_values = ops.cache(self._shape, len(blocks))

        # Attention does not mind the patches' order. In this one, those that merge into a token are adjacent.
        side, scale = config.image_size // patch, config.scale_factor
        self._order = np.arange(side * side).reshape(side // scale, scale, -1, scale).swapaxes(1, 2).ravel()
        name = f"{PREFIX}.embeddings"
        self._patches = ops.weight(
            checkpoint.bf16(f"{name}.patch_embedding.weight", width, 3, patch, patch).reshape(width, -1)
        )
        positions = checkpoint.floats(f"{name}.position_embedding.weight", config.patches, width)
        self._start = positions[self._order] + checkpoint.floats(f"{name}.patch_embedding.bias", width)
        self._layers = [
            self._load_layer(f"{PREFIX}.encoder.layers.{index}") for index in range(config.num_hidden_layers)
        ]
        self._final_norm = self._load_norm(f"{PREFIX}.post_layernorm")
        self._connector = ops.weight(
            checkpoint.bf16("model.connector.modality_projection.proj.weight", text_width, width * scale**2)
        )
        self._hidden = ops.activation(self._start)
        self._pixels = ops.activation(np.zeros((config.patches, 3 * patch * patch), np.float32))
        self._encoded: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()

    def embeddings(self, tile: Tile) -> NDArray[np.float32]:
        """One for each of the tile's tokens. A prompt that differs before an image still finds it encoded."""
        found = self._encoded.pop(tile.digest, None)
        found = self._encoded[tile.digest] = self._encode(tile.pixels) if found is None else found
        if len(self._encoded) * found.nbytes > CACHE_BYTES:
            self._encoded.popitem(last=False)
        return found

    def _encode(self, pixels: bytes) -> NDArray[np.float32]:
        ops, batch, shape, config = self._ops, self._batch, self._shape, self._config
        side, patch = config.image_size // config.patch_size, config.patch_size
        grid = np.frombuffer(pixels, np.uint8).reshape(3, side, patch, side, patch).transpose(1, 3, 0, 2, 4)
        mean, deviation = (
            np.repeat(255 * np.array(each, np.float32), patch * patch)
            for each in (config.image_mean, config.image_std)
        )
        patches = ops.overwrite(
            self._pixels, 0, (grid.reshape(config.patches, -1)[self._order] - mean) / deviation
        )
        hidden = ops.add_projection(
            batch, ops.overwrite(self._hidden, 0, self._start), patches, self._patches
        )
        for layer in self._layers:
            normed = ops.layer_norm(batch, hidden, *layer.attention_norm)
            qkv = ops.project_qkv(batch, shape, self._keys_and_values, normed, Norm(None, 0), layer.qkv, None)
            hidden = self._add(
                hidden, ops.attend(batch, shape, self._keys_and_values, qkv, causal=False), layer.output
            )
            inner = ops.project(batch, ops.layer_norm(batch, hidden, *layer.mlp_norm), layer.widen.weight)
            hidden = self._add(hidden, ops.add_bias(batch, inner, layer.widen.bias, gelu=True), layer.narrow)
        merged = ops.layer_norm(batch, hidden, *self._final_norm).reshape([config.tile_tokens, -1])
        return ops.read(ops.project(self._merged, merged, self._connector), config.tile_tokens)

    def _add(self, hidden: Activation, values: Activation, linear: Linear) -> Activation:
        hidden = self._ops.add_projection(self._batch, hidden, values, linear.weight)
        return self._ops.add_bias(self._batch, hidden, linear.bias, gelu=False)

    def _load_norm(self, name: str) -> LayerNorm:
        scale, shift = (
            self._ops.vector(self._checkpoint.floats(f"{name}.{part}", self._config.hidden_size))
            for part in ("weight", "bias")
        )
        return LayerNorm(Norm(scale, self._config.layer_norm_eps), shift)

    def _load_linear(self, outputs: int, inputs: int, *names: str) -> Linear:
        weights = [self._checkpoint.bf16(f"{name}.weight", outputs, inputs) for name in names]
        biases = [self._checkpoint.floats(f"{name}.bias", outputs) for name in names]
        return Linear(self._ops.weight(*weights), self._ops.vector(np.concatenate(biases)))

    def _load_layer(self, name: str) -> Layer:
        width, inner = self._config.hidden_size, self._config.intermediate_size
        qkv = self._load_linear(width, width, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        return Layer(
            attention_norm=self._load_norm(f"{name}.layer_norm1"),
            qkv=Qkv(qkv.weight, rotate=False, bias=qkv.bias),
            output=self._load_linear(width, width, f"{name}.self_attn.out_proj"),
            mlp_norm=self._load_norm(f"{name}.layer_norm2"),
            widen=self._load_linear(inner, width, f"{name}.mlp.fc1"),
            narrow=self._load_linear(width, inner, f"{name}.mlp.fc2"),
        )
