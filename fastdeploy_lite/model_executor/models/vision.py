"""What the image encoders share: patches in, and a transformer in which every patch sees every other."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.vision_config import Vision
from fastdeploy_lite.model_executor.models.weights import Tensors
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Batch,
    Gelu,
    Norm,
    Ops,
    Qkv,
    Vector,
    Weight,
    make_batch,
)

BLOCK_SIZE = 16


class LayerNorm(NamedTuple):
    norm: Norm
    shift: Vector

    @classmethod
    def load(cls, ops: Ops, tensors: Tensors, name: str, width: int, epsilon: float) -> "LayerNorm":
        scale, shift = (ops.vector(tensors.vector(f"{name}.{part}", width)) for part in ("weight", "bias"))
        return cls(Norm(scale=scale, epsilon=epsilon), shift)


class Linear(NamedTuple):
    weight: Weight
    bias: Vector

    @classmethod
    def load(cls, ops: Ops, tensors: Tensors, outputs: int, inputs: int, name: str) -> "Linear":
        weight, bias = tensors.linear(name, outputs, inputs), tensors.vector(f"{name}.bias", outputs)
        return cls(ops.weight(weight), ops.vector(bias))

    def apply(self, ops: Ops, batch: Batch, values: Activation, gelu: Gelu = Gelu.NONE) -> Activation:
        return ops.add_bias(batch, ops.project(batch, values, self.weight), self.bias, gelu=gelu)

    def add(
        self, ops: Ops, batch: Batch, hidden: Activation, values: Activation, gelu: Gelu = Gelu.NONE
    ) -> Activation:
        return ops.add_bias(
            batch, ops.add_projection(batch, hidden, values, self.weight), self.bias, gelu=gelu
        )


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: LayerNorm
    qkv: Qkv
    output: Linear
    mlp_norm: LayerNorm
    widen: Linear
    narrow: Linear


class Names(NamedTuple):
    """Those after `layers` are within a layer."""

    final_norm: str
    layers: str
    attention_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp_norm: str
    widen: str = "mlp.fc1"
    narrow: str = "mlp.fc2"


def one_sequence(ops: Ops, rows: int) -> Batch:
    return make_batch(ops.device, ([0] * rows, 0, range(-(-rows // BLOCK_SIZE))))


def normalized(config: Vision, patches: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Each row is one patch's [channel][y][x]."""
    mean, deviation = (
        np.repeat(255 * np.array(each, np.float32), config.patch_size**2)
        for each in (config.image_mean, config.image_std)
    )
    return np.asarray((patches - mean) / deviation, np.float32)


class VisionTransformer:
    def __init__(
        self, config: Vision, ops: Ops, tensors: Tensors, names: Names, gelu: Gelu, most_patches: int
    ) -> None:
        self._config, self._ops, self._tensors, self._gelu = config, ops, tensors, gelu
        heads = config.num_attention_heads
        self.shape = AttentionShape(
            kv_heads=heads, heads=heads, head_dim=config.padded_head_dim, block_size=BLOCK_SIZE
        )
        self._keys_and_values = ops.cache(self.shape, -(-most_patches // BLOCK_SIZE))
        self._layers = [self._load_layer(names, index) for index in range(config.num_hidden_layers)]
        self._final_norm = self._load_norm(names.final_norm)

    def forward(self, batch: Batch, hidden: Activation, rotation: Activation = None) -> Activation:
        """The patches that merge into a token must be adjacent. They come back joined in one row."""
        ops, shape, cache = self._ops, self.shape, self._keys_and_values
        for layer in self._layers:
            normed = ops.layer_norm(batch, hidden, *layer.attention_norm)
            weights = layer.qkv._replace(rotate=rotation is not None)
            qkv = ops.project_qkv(batch, shape, cache, normed, Norm(scale=None, epsilon=0), weights, rotation)
            hidden = layer.output.add(ops, batch, hidden, ops.attend(batch, shape, cache, qkv, causal=False))
            inner = layer.widen.apply(ops, batch, ops.layer_norm(batch, hidden, *layer.mlp_norm), self._gelu)
            hidden = layer.narrow.add(ops, batch, hidden, inner)
        normed = ops.layer_norm(batch, hidden, *self._final_norm)
        return normed.reshape([-1, normed.shape[1] * self._config.scale_factor**2])

    def _load_norm(self, name: str) -> LayerNorm:
        config = self._config
        return LayerNorm.load(self._ops, self._tensors, name, config.hidden_size, config.layer_norm_eps)

    def _load_layer(self, names: Names, index: int) -> Layer:
        ops, tensors, layer = self._ops, self._tensors, f"{names.layers}.{index}"
        width, inner = self._config.hidden_size, self._config.intermediate_size
        parts, outputs = [f"{layer}.{part}" for part in names.qkv], 3 * width // len(names.qkv)
        qkv = (self._pad_heads(tensors.linear(part, outputs, width)) for part in parts)
        bias = np.concatenate([tensors.vector(f"{part}.bias", outputs) for part in parts])
        output = self._pad_heads(tensors.linear(f"{layer}.{names.output}", width, width), axis=1)
        return Layer(
            attention_norm=self._load_norm(f"{layer}.{names.attention_norm}"),
            qkv=Qkv(projection=ops.weight(*qkv), rotate=False, bias=ops.vector(self._pad_heads(bias))),
            output=Linear(
                ops.weight(output), ops.vector(tensors.vector(f"{layer}.{names.output}.bias", width))
            ),
            mlp_norm=self._load_norm(f"{layer}.{names.mlp_norm}"),
            widen=Linear.load(ops, tensors, inner, width, f"{layer}.{names.widen}"),
            narrow=Linear.load(ops, tensors, width, inner, f"{layer}.{names.narrow}"),
        )

    def _pad_heads(self, values: NDArray[Any], axis: int = 0) -> NDArray[Any]:
        """With zeros after each half of a head, so that RoPE still finds its pairs half a head apart."""
        half, zeros = self._config.head_dim // 2, (self.shape.head_dim - self._config.head_dim) // 2
        ends = np.arange(half, values.shape[axis] + 1, half)
        return np.insert(values, ends.repeat(zeros), 0, axis) if zeros else values
