"""The ops in plain fp32 Paddle: slow, short, and the oracle for the kernels."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_lite.model_executor.ops.device import Bf16, Device, Records, widen
from fastdeploy_lite.model_executor.ops.interface import (
    AttentionShape,
    Axis,
    Batch,
    Gelu,
    Norm,
    Qkv,
    Router,
    VisionExperts,
)


def _normed(hidden: Tensor, norm: Norm) -> Tensor:
    if norm.scale is None:
        return hidden
    return hidden * paddle.rsqrt(hidden.square().mean(-1, keepdim=True) + norm.epsilon) * norm.scale


def _gated_mlp(values: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = (values @ gate_up.T).chunk(2, -1)
    return (paddle.nn.functional.silu(gate) * up) @ down.T


def _mixture(normed: Tensor, router: Router, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """What the chosen experts add, and what the shared ones add."""
    routed, count = len(router.bias), len(router.bias) + router.shared
    probabilities = paddle.nn.functional.softmax(normed @ router.gates.T)
    chosen = (probabilities + router.bias).topk(router.chosen)[1]
    weights = probabilities * paddle.nn.functional.one_hot(chosen, routed).sum(1)
    if router.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    results = [
        _gated_mlp(normed, *pair) for pair in zip(gate_up.chunk(count), down.chunk(count), strict=True)
    ]
    return (paddle.stack(results[:routed], 1) * weights.unsqueeze(2)).sum(1), sum(results[routed:])


def _indices(values: NDArray[np.integer]) -> Tensor:
    return paddle.to_tensor(values.astype(np.int64))


def _cache_rows(
    batch: Batch, shape: AttentionShape, first_block: NDArray[np.integer], positions: NDArray[np.integer]
) -> Tensor:
    blocks = batch.blocks.read()[first_block + positions // shape.block_size]
    return _indices(blocks * shape.block_size + positions % shape.block_size)


class ReferenceOps:
    def __init__(self, device: Device) -> None:
        self.device = device

    def activation(self, values: NDArray[np.float32]) -> Tensor:
        return paddle.to_tensor(values, "float32")

    def read(self, activation: Tensor, rows: int) -> NDArray[np.float32]:
        return np.array(activation[:rows])

    def overwrite(self, activation: Tensor, row: int, values: NDArray[np.float32]) -> Tensor:
        activation[row : row + len(values)] = self.activation(values)
        return activation

    def weight(self, *parts: Bf16, least_bits: int = 0) -> Tensor:
        return paddle.to_tensor(widen(np.concatenate(parts)))

    def gated_weight(self, *pairs: Bf16) -> Tensor:
        return self.weight(*pairs)

    def stacked_weight(self, *matrices: Bf16) -> Tensor:
        return self.weight(*matrices)

    def vector(self, values: NDArray[np.float32]) -> Tensor:
        return paddle.to_tensor(values)

    def cache(self, shape: AttentionShape, blocks: int) -> Tensor:
        return paddle.zeros([blocks * shape.block_size, 2 * shape.kv_heads, shape.head_dim])

    def embed(self, batch: Batch, embedding: Tensor) -> Tensor:
        return embedding.gather(_indices(batch.rows.read()["token"]))

    def rotation(
        self,
        batch: Batch,
        shape: AttentionShape,
        frequencies: Tensor,
        magnitude: float = 1,
        axes: Records | None = None,
    ) -> Tensor:
        positions = batch.rows.read()["position"][:, None]
        if axes and batch.places:
            positions = np.stack([batch.places.read()[Axis(axis).name.lower()] for axis in axes.read()], 1)
        angles = _indices(positions).astype("float32") * frequencies
        return magnitude * paddle.concat([angles.cos(), angles.sin()], -1)

    def project_qkv(
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Tensor,
        hidden: Tensor,
        norm: Norm,
        weights: Qkv,
        rotation: Tensor,
    ) -> Tensor:
        rows = batch.rows.read()
        qkv = _normed(hidden, norm) @ weights.projection.T + (0 if weights.bias is None else weights.bias)
        heads = qkv.reshape([len(rows), -1, shape.head_dim]).split(
            [shape.heads, shape.kv_heads, shape.kv_heads], 1
        )
        for index in range(2):
            if weights.head_norms is not None:
                heads[index] = _normed(heads[index], Norm(weights.head_norms.chunk(2)[index], norm.epsilon))
            if weights.rotate:
                (first, second), (cos, sin) = heads[index].chunk(2, -1), rotation.unsqueeze(1).chunk(2, -1)
                heads[index] = paddle.concat([first * cos - second * sin, second * cos + first * sin], -1)
        qkv = paddle.concat(heads, 1)
        cache.scatter_(
            _cache_rows(batch, shape, rows["first_block"], rows["position"]), qkv[:, shape.heads :]
        )
        return qkv.flatten(1)

    def attend(
        self, batch: Batch, shape: AttentionShape, cache: Tensor, qkv: Tensor, *, causal: bool = True
    ) -> Tensor:
        rows = batch.rows.read()
        queries = qkv.reshape([len(rows), -1, shape.head_dim])[:, : shape.heads]
        contexts = []
        for first_block in dict.fromkeys(rows["first_block"]):
            mine = np.flatnonzero(rows["first_block"] == first_block)
            past = np.arange(rows["position"][mine[-1]] + 1)
            cached = cache.gather(_cache_rows(batch, shape, first_block, past)).transpose([1, 0, 2])
            keys, values = cached.repeat_interleave(shape.heads // shape.kv_heads, 0).chunk(2, 0)
            scores = queries.gather(_indices(mine)).transpose([1, 0, 2]) @ keys.transpose([0, 2, 1])
            future = np.where(causal & (past > rows["position"][mine, None]), -np.inf, 0).astype(np.float32)
            weights = paddle.nn.functional.softmax(scores / shape.head_dim**0.5 + paddle.to_tensor(future))
            contexts.append((weights @ values).transpose([1, 0, 2]).flatten(1))
        return paddle.concat(contexts)

    def add_projection(self, batch: Batch, hidden: Tensor, values: Tensor, projection: Tensor) -> Tensor:
        return hidden + values @ projection.T

    def project(self, batch: Batch, values: Tensor, projection: Tensor) -> Tensor:
        return values @ projection.T

    def layer_norm(self, batch: Batch, values: Tensor, norm: Norm, shift: Tensor) -> Tensor:
        return _normed(values - values.mean(-1, keepdim=True), norm) + shift

    def add_bias(self, batch: Batch, values: Tensor, bias: Tensor, *, gelu: Gelu = Gelu.NONE) -> Tensor:
        values = values + bias
        if gelu == Gelu.QUICK:
            return values * paddle.nn.functional.sigmoid(1.702 * values)
        return paddle.nn.functional.gelu(values, approximate=gelu == Gelu.TANH) if gelu else values

    def add_gated_mlp(
        self, batch: Batch, hidden: Tensor, norm: Norm, gate_up: Tensor, down: Tensor
    ) -> Tensor:
        return hidden + _gated_mlp(_normed(hidden, norm), gate_up, down)

    def add_experts(
        self,
        batch: Batch,
        hidden: Tensor,
        norm: Norm,
        router: Router,
        gate_up: Tensor,
        down: Tensor,
        vision: VisionExperts | None = None,
    ) -> Tensor:
        normed = _normed(hidden, norm)
        routed, shared = _mixture(normed, router, gate_up, down)
        if vision and batch.places:
            router = router._replace(gates=vision.gates, bias=vision.bias, shared=0)
            of_image = _indices(batch.places.read()["vision"][:, None]) != 0
            routed = paddle.where(of_image, _mixture(normed, router, vision.gate_up, vision.down)[0], routed)
        return hidden + routed + shared

    def logits(
        self, picks: Records, hidden: Tensor, norm: Norm, head: Tensor, better_head: Tensor | None = None
    ) -> Tensor:
        return _normed(hidden.gather(_indices(picks.read()["row"])), norm) @ head.T
