"""The ops on custom kernels. custom_ops/common/ops.h has each kernel's arguments.

Kernels take them by position, so fields are passed by name and never by unpacking a NamedTuple.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.ops.device import Bf16, Buffer, Device, Records
from fastdeploy_lite.model_executor.ops.interface import (
    AttentionShape,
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
from fastdeploy_lite.model_executor.ops.layout import GATE_RUN, GATED, JOINED, STACK_UNIT, STACKED


class PackedWeight(NamedTuple):
    packed: Buffer
    outputs: int
    inputs: int
    bits: int


class NativeOps:
    def __init__(
        self, device: Device, max_rows: int, max_picks: int, bits: int = 16, *, in_background: bool = False
    ) -> None:
        """Weights get `bits` each. `in_background`, they are quantized on this thread, beside other ops."""
        self._bits = bits
        self._in_background = in_background
        self.device = device
        self._kernels = device.kernels
        self._max_rows = max_rows
        self._max_picks = max_picks
        self._outputs: dict[tuple[str, int], Buffer] = {}

    def activation(self, values: NDArray[np.float32]) -> Buffer:
        return Records.of(self.device, np.ascontiguousarray(values, np.float32)).buffer

    def read(self, activation: Buffer, rows: int) -> NDArray[np.float32]:
        values = np.empty((rows, activation.shape[1] // 4), np.float32)
        self._kernels.download(activation, values)
        return values

    def overwrite(self, activation: Buffer, row: int, values: NDArray[np.float32]) -> Buffer:
        self._kernels.upload(values, activation, row)
        return activation

    def weight(self, *parts: Bf16, least_bits: int = 0) -> PackedWeight:
        return self._pack(parts, JOINED, sum(map(len, parts)), max(self._bits, least_bits))

    def gated_weight(self, *pairs: Bf16) -> PackedWeight:
        inner = len(pairs[0])
        return self._pack(pairs, GATED, len(pairs) * (inner + -inner % GATE_RUN), self._bits)

    def stacked_weight(self, *matrices: Bf16) -> PackedWeight:
        outputs = len(matrices[0])
        return self._pack(matrices, STACKED, len(matrices) * (outputs + -outputs % STACK_UNIT), self._bits)

    def vector(self, values: NDArray[np.float32]) -> Buffer:
        return self.activation(values[None])

    def cache(self, shape: AttentionShape, blocks: int) -> Buffer:
        return self._reserved(blocks, shape.block_bytes)

    def states(self, shape: DeltaShape, live: int, snapshots: int) -> States:
        return States(
            self._reserved(live, shape.state_bytes), self._reserved(snapshots, shape.snapshot_bytes)
        )

    def hidden_cache(self, width: int, block_size: int, blocks: int) -> Buffer:
        return self._reserved(blocks, 2 * block_size * width)

    def embed(self, batch: Batch, embedding: PackedWeight) -> Buffer:
        hidden = self._output("hidden", embedding.inputs)
        self._kernels.embed(batch.rows.count, batch.rows.buffer, *_weight(embedding), hidden)
        return hidden

    def rotation(
        self,
        batch: Batch,
        shape: AttentionShape,
        frequencies: Buffer,
        magnitude: float = 1,
        axes: Records | None = None,
    ) -> Buffer:
        rotation = self._output("rotation", shape.head_dim)
        by_axis = (batch.places.buffer, axes.buffer) if axes and batch.places else ()
        self._kernels.rotation(
            batch.rows.count, batch.rows.buffer, frequencies, magnitude, rotation, *by_axis
        )
        return rotation

    def project_qkv(
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Buffer,
        hidden: Buffer,
        norm: Norm,
        weights: Qkv,
        rotation: Buffer,
    ) -> Buffer:
        qkv = self._output("qkv", weights.projection.outputs)
        self._kernels.project_qkv(
            *_paged_attention(batch, shape, cache, qkv),
            *_weight(weights.projection),
            hidden,
            0 if norm.scale is None else norm.scale,
            norm.epsilon,
            weights.rotate,
            0 if weights.bias is None else weights.bias,
            0 if weights.head_norms is None else weights.head_norms,
            *((rotation,) if weights.rotate else ()),
        )
        return qkv

    def attend(
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Buffer,
        qkv: Buffer,
        *,
        causal: bool = True,
        skip_first: bool = False,
    ) -> Buffer:
        context = self._output("context", shape.heads * shape.head_dim)
        self._kernels.attend(
            *_paged_attention(batch, shape, cache, qkv), causal, skip_first, batch.lone_rows, context
        )
        return context

    def delta_rule(
        self,
        batch: Batch,
        shape: DeltaShape,
        states: States,
        projected: Buffer,
        controls: Buffer,
        weights: DeltaWeights,
    ) -> Buffer:
        assert batch.state_rows
        context = self._output("context", shape.outputs)
        self._kernels.delta_rule(
            *(batch.rows.count, batch.rows.buffer, batch.state_rows.buffer),
            *(shape.key_heads, shape.value_heads, shape.key_dim, shape.value_dim, shape.taps, shape.pending),
            *(states.live, states.snapshots, projected, controls),
            *(weights.filter, weights.rates, *_norm(weights.norm), context),
        )
        return context

    def gate(self, batch: Batch, values: Buffer, gates: Buffer) -> Buffer:
        self._kernels.gate(batch.rows.count, values, gates)
        return values

    def keep_hidden(self, batch: Batch, block_size: int, cache: Buffer, hidden: Buffer, norm: Norm) -> None:
        self._kernels.keep_hidden(*_paging(batch), block_size, hidden, cache, *_norm(norm))

    def recall_hidden(self, batch: Batch, block_size: int, cache: Buffer) -> Buffer:
        hidden = self._output("recalled", cache.shape[1] // (2 * block_size))
        self._kernels.recall_hidden(*_paging(batch), block_size, hidden, cache)
        return hidden

    def add_projection(
        self, batch: Batch, hidden: Buffer, values: Buffer, projection: PackedWeight, norm: Norm | None = None
    ) -> Buffer:
        self._kernels.project(batch.rows.count, *_weight(projection), values, hidden, True, *_norm(norm))
        return hidden

    def project(
        self, batch: Batch, values: Buffer, projection: PackedWeight, norm: Norm | None = None
    ) -> Buffer:
        projected = self._output("projected", projection.outputs)
        if projected is values:  # a GPU would overwrite inputs that it has yet to read
            projected = self._output("projected again", projection.outputs)
        self._kernels.project(batch.rows.count, *_weight(projection), values, projected, False, *_norm(norm))
        return projected

    def layer_norm(self, batch: Batch, values: Buffer, norm: Norm, shift: Buffer) -> Buffer:
        normed = self._output("normed", values.shape[1] // 4)
        self._kernels.layer_norm(batch.rows.count, values, norm.scale, norm.epsilon, shift, normed)
        return normed

    def add_bias(self, batch: Batch, values: Buffer, bias: Buffer, *, gelu: Gelu = Gelu.NONE) -> Buffer:
        self._kernels.add_bias(batch.rows.count, values, bias, int(gelu))
        return values

    def add_gated_mlp(
        self, batch: Batch, hidden: Buffer, norm: Norm, gate_up: PackedWeight, down: PackedWeight
    ) -> Buffer:
        self._kernels.add_gated_mlp(
            batch.rows.count, *_weight(down), *_weight(gate_up), hidden, norm.scale, norm.epsilon
        )
        return hidden

    def add_experts(
        self,
        batch: Batch,
        hidden: Buffer,
        norm: Norm,
        router: Router,
        gate_up: PackedWeight,
        down: PackedWeight,
        vision: VisionExperts | None = None,
    ) -> Buffer:
        banks = [router.gates, router.bias, *_weight(down), *_weight(gate_up)]
        if vision and batch.places and batch.has_vision:
            banks += [batch.places.buffer, vision.gates, vision.bias]
            banks += [*_weight(vision.down), *_weight(vision.gate_up)]
        self._kernels.add_experts(
            batch.rows.count,
            hidden,
            norm.scale,
            norm.epsilon,
            router.chosen,
            router.shared,
            router.normalize,
            *banks,
        )
        return hidden

    def logits(
        self,
        picks: Records,
        hidden: Buffer,
        norm: Norm,
        head: PackedWeight,
        better_head: PackedWeight | None = None,
    ) -> Buffer:
        logits = self._output("logits", head.outputs, self._max_picks)
        self._kernels.logits(
            picks.count,
            picks.buffer,
            *_weight(head),
            hidden,
            norm.scale,
            norm.epsilon,
            logits,
            *(_weight(better_head) if better_head else ()),
        )
        return logits

    def _pack(self, parts: tuple[Bf16, ...], joint: int, outputs: int, bits: int) -> PackedWeight:
        size = 1
        packed = self.device.empty(1, size)
        while (needed := self._kernels.pack(packed, joint, bits, self._in_background, *parts)) > size:
            size, packed = needed, self._reserved(1, needed)
        return PackedWeight(packed=packed, outputs=outputs, inputs=parts[0].shape[1], bits=bits)

    def _output(self, name: str, width: int, rows: int | None = None) -> Buffer:
        """Allocated once, so a step allocates nothing and can be captured in a graph."""
        buffer = self._outputs.get((name, width))
        if buffer is None:
            buffer = self._outputs[name, width] = self._reserved(rows or self._max_rows, 4 * width)
        return buffer

    def _reserved(self, rows: int, row_bytes: int) -> Buffer:
        buffer = self.device.empty(rows, row_bytes)
        self._kernels.reserve(buffer)
        return buffer


def _weight(weight: PackedWeight) -> tuple[Buffer, int, int, int]:
    """What `Arguments::weight` reads."""
    return weight.packed, weight.outputs, weight.inputs, weight.bits


def _norm(norm: Norm | None) -> tuple[Buffer | float, ...]:
    return (norm.scale, norm.epsilon) if norm else ()


def _paging(batch: Batch) -> tuple[int, Buffer, Buffer]:
    return batch.rows.count, batch.rows.buffer, batch.blocks.buffer


def _paged_attention(
    batch: Batch, shape: AttentionShape, cache: Buffer, qkv: Buffer
) -> tuple[Buffer | int, ...]:
    """What `PagedAttention` reads."""
    return (
        *_paging(batch),
        shape.kv_heads,
        shape.heads,
        shape.head_dim,
        shape.block_size,
        cache,
        qkv,
    )
