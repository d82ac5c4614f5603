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
    DeltaShape,
    DeltaWeights,
    Gelu,
    Norm,
    Qkv,
    Router,
    States,
    VisionExperts,
)
from fastdeploy_lite.model_executor.ops.layout import NO_SNAPSHOT


def _normed(hidden: Tensor, norm: Norm | None) -> Tensor:
    if norm is None or norm.scale is None:
        return hidden
    return hidden * paddle.rsqrt(hidden.square().mean(-1, keepdim=True) + norm.epsilon) * norm.scale


def _gated_mlp(values: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    gate, up = (values @ gate_up.T).chunk(2, -1)
    return (paddle.nn.functional.silu(gate) * up) @ down.T


def _mixture(normed: Tensor, router: Router, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    """What the chosen experts add, and what the shared ones add."""
    routed, count = len(router.bias), len(router.bias) + router.shared
    logits = normed @ router.gates.T
    probabilities = paddle.nn.functional.softmax(logits[:, :routed])
    chosen = (probabilities + router.bias).topk(router.chosen)[1]
    weights = probabilities * paddle.nn.functional.one_hot(chosen, routed).sum(1)
    if router.normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    results = [
        _gated_mlp(normed, *pair) for pair in zip(gate_up.chunk(count), down.chunk(count), strict=True)
    ]
    shared = sum(results[routed:]) * (logits[:, routed:].sigmoid() if len(router.gates) > routed else 1)
    return (paddle.stack(results[:routed], 1) * weights.unsqueeze(2)).sum(1), shared


def _unit_heads(values: Tensor, shape: DeltaShape) -> Tensor:
    heads = values.reshape([shape.key_heads, shape.key_dim, 1])
    heads = heads * paddle.rsqrt(heads.square().sum(1, keepdim=True) + 1e-6)
    return heads.repeat_interleave(shape.value_heads // shape.key_heads, 0)


def _delta_step(
    shape: DeltaShape, matrices: Tensor, inputs: Tensor, controls: Tensor, weights: DeltaWeights
) -> tuple[Tensor, Tensor]:
    """From a token's window of inputs to the heads' new matrices and their outputs."""
    keys_size = shape.key_heads * shape.key_dim
    mixed = paddle.nn.functional.silu((inputs * weights.filter).sum(0))
    queries, keys, values = mixed.split([keys_size, keys_size, shape.outputs])
    queries, keys = _unit_heads(queries, shape) / shape.key_dim**0.5, _unit_heads(keys, shape)
    (strengths, steps), (rates, biases) = (each.reshape([2, -1, 1, 1]) for each in (controls, weights.rates))
    matrices = matrices * (-rates * paddle.nn.functional.softplus(steps + biases)).exp()
    errors = values.reshape([-1, 1, shape.value_dim]) - (matrices * keys).sum(1, keepdim=True)
    matrices = matrices + keys * errors * strengths.sigmoid()
    return matrices, (matrices * queries).sum(1)


def _indices(values: NDArray[np.integer]) -> Tensor:
    return paddle.to_tensor(values.astype(np.int64))


def _cache_rows(
    batch: Batch, block_size: int, first_block: NDArray[np.integer], positions: NDArray[np.integer]
) -> Tensor:
    blocks = batch.blocks.read()[first_block + positions // block_size]
    return _indices(blocks * block_size + positions % block_size)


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

    def states(self, shape: DeltaShape, live: int, snapshots: int) -> States:
        """A live state is kept whole for each position that is not settled."""
        return States([{} for _ in range(live)], [None] * snapshots)

    def hidden_cache(self, width: int, block_size: int, blocks: int) -> Tensor:
        return paddle.zeros([blocks * block_size, width])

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
        lengths = 1 + (magnitude - 1) * (frequencies != 0).astype("float32")
        return paddle.concat([lengths * angles.cos(), lengths * angles.sin()], -1)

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
            _cache_rows(batch, shape.block_size, rows["first_block"], rows["position"]), qkv[:, shape.heads :]
        )
        return qkv.flatten(1)

    def attend(
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Tensor,
        qkv: Tensor,
        *,
        causal: bool = True,
        skip_first: bool = False,
    ) -> Tensor:
        rows = batch.rows.read()
        queries = qkv.reshape([len(rows), -1, shape.head_dim])[:, : shape.heads]
        contexts = []
        for first_block in dict.fromkeys(rows["first_block"]):
            mine = np.flatnonzero(rows["first_block"] == first_block)
            past = np.arange(int(skip_first), rows["position"][mine[-1]] + 1)
            cached = cache.gather(_cache_rows(batch, shape.block_size, first_block, past)).transpose(
                [1, 0, 2]
            )
            keys, values = cached.repeat_interleave(shape.heads // shape.kv_heads, 0).chunk(2, 0)
            scores = queries.gather(_indices(mine)).transpose([1, 0, 2]) @ keys.transpose([0, 2, 1])
            future = np.where(causal & (past > rows["position"][mine, None]), -np.inf, 0).astype(np.float32)
            weights = paddle.nn.functional.softmax(scores / shape.head_dim**0.5 + paddle.to_tensor(future))
            contexts.append((weights @ values).transpose([1, 0, 2]).flatten(1))
        return paddle.concat(contexts)

    def delta_rule(
        self,
        batch: Batch,
        shape: DeltaShape,
        states: States,
        projected: Tensor,
        controls: Tensor,
        weights: DeltaWeights,
    ) -> Tensor:
        assert batch.state_rows
        matrices = paddle.zeros([shape.value_heads, shape.key_dim, shape.value_dim])
        empty = matrices, paddle.zeros([shape.taps - 1, shape.channels])
        outputs, last_sequence = [], None
        rows = zip(batch.rows.read().tolist(), batch.state_rows.read().tolist(), strict=True)
        for row, ((_, position, sequence), (state, settled, load, save)) in enumerate(rows):
            by_position = states.live[state]
            if sequence != last_sequence and (load != NO_SNAPSHOT or not position):
                by_position[position] = empty if load == NO_SNAPSHOT else states.snapshots[load]
            matrices, recent = by_position[position]
            inputs = paddle.concat([recent, projected[row : row + 1, : shape.channels]])
            matrices, output = _delta_step(shape, matrices, inputs, controls[row], weights)
            by_position[position + 1], last_sequence = (matrices, inputs[1:]), sequence
            states.live[state] = {
                at: kept for at, kept in by_position.items() if at > position or at >= settled
            }
            if save != NO_SNAPSHOT:
                states.snapshots[save] = by_position[position + 1]
            outputs.append(output)
        gates = paddle.nn.functional.silu(projected[:, shape.channels :])
        return _normed(paddle.stack(outputs), weights.norm).flatten(1) * gates

    def gate(self, batch: Batch, values: Tensor, gates: Tensor) -> Tensor:
        return values * gates.sigmoid()

    def keep_hidden(self, batch: Batch, block_size: int, cache: Tensor, hidden: Tensor, norm: Norm) -> None:
        rows = batch.rows.read()
        cache.scatter_(
            _cache_rows(batch, block_size, rows["first_block"], rows["position"]), _normed(hidden, norm)
        )

    def recall_hidden(self, batch: Batch, block_size: int, cache: Tensor) -> Tensor:
        rows = batch.rows.read()
        kept = cache.gather(
            _cache_rows(batch, block_size, rows["first_block"], np.maximum(rows["position"] - 1, 0))
        )
        return kept * self.activation((rows["position"][:, None] > 0).astype(np.float32))

    def add_projection(
        self, batch: Batch, hidden: Tensor, values: Tensor, projection: Tensor, norm: Norm | None = None
    ) -> Tensor:
        return hidden + self.project(batch, values, projection, norm)

    def project(self, batch: Batch, values: Tensor, projection: Tensor, norm: Norm | None = None) -> Tensor:
        return _normed(values, norm) @ projection.T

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
