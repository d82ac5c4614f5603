"""The ops that a decoder is written in. `ReferenceOps` says what they mean; `NativeOps` makes them fast."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.layout_header import CONSTANTS
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Bf16, Device, Records

# Each implementation owns the layout of these. An op may overwrite the `hidden` that it returns, and an
# activation lasts until the op that made it is called again.
Weight = Any
Vector = Any
Cache = Any
Activation = Any


class Batch(NamedTuple):
    rows: Records  # of ROW
    blocks: Records  # of INDEX: each sequence's cache blocks, one sequence after another
    lone_rows: int  # how many rows at the start have few neighbours in their sequence
    places: Records | None = None  # of PLACE, one for each row, where RoPE has several axes
    has_vision: bool = False  # some place is part of an image


def make_batch(
    device: Device, *sequences: tuple[Sequence[int], int, Sequence[int]], lone_rows: int = 0
) -> Batch:
    """Each sequence is its tokens, their first position, and its blocks."""
    rows: list[tuple[int, int, int]] = []
    blocks: list[int] = []
    for tokens, start, own in sequences:
        rows += [(token, start + i, len(blocks)) for i, token in enumerate(tokens)]
        blocks.extend(own)
    arrays = np.array(rows, layout.ROW), np.array(blocks, layout.INDEX)
    return Batch(Records.of(device, arrays[0]), Records.of(device, arrays[1]), lone_rows)


def with_places(device: Device, batch: Batch, places: Sequence[tuple[int, int, int, int]]) -> Batch:
    records = np.array(places, layout.PLACE)
    return batch._replace(places=Records.of(device, records), has_vision=bool(records["vision"].any()))


class Axis(IntEnum):
    """The fields of a place that a frequency of RoPE can follow."""

    TIME = CONSTANTS["kAxisTime"]
    Y = CONSTANTS["kAxisY"]
    X = CONSTANTS["kAxisX"]


class Gelu(IntEnum):
    NONE = CONSTANTS["Gelu::kNone"]
    TANH = CONSTANTS["Gelu::kTanh"]
    QUICK = CONSTANTS["Gelu::kQuick"]
    ERF = CONSTANTS["Gelu::kErf"]


class AttentionShape(NamedTuple):
    kv_heads: int
    heads: int
    head_dim: int
    block_size: int

    @property
    def block_bytes(self) -> int:
        """Of one layer's bf16 keys and values."""
        return 2 * 2 * self.kv_heads * self.block_size * self.head_dim


class Norm(NamedTuple):
    scale: Vector  # project_qkv takes None for no norm
    epsilon: float


class Qkv(NamedTuple):
    projection: Weight
    rotate: bool
    bias: Vector = None
    head_norms: Vector = None  # RMSNorm's scales for a query head, then for a key head


class Router(NamedTuple):
    gates: Activation  # [experts, hidden], in fp32
    bias: Vector  # steers the choice, but not the weights
    chosen: int
    shared: int  # experts after the routed ones, which every token takes with weight 1
    normalize: bool


class VisionExperts(NamedTuple):
    """What the rows of images choose from in place of the routed experts. Their size may differ."""

    gates: Activation
    bias: Vector
    gate_up: Weight
    down: Weight


class Ops(Protocol):
    device: Device  # where batches and picks must be

    def activation(self, values: NDArray[np.float32]) -> Activation: ...

    def read(self, activation: Activation, rows: int) -> NDArray[np.float32]: ...

    def overwrite(self, activation: Activation, row: int, values: NDArray[np.float32]) -> Activation: ...

    def weight(self, *parts: Bf16, least_bits: int = 0) -> Weight:
        """From matrices of [outputs, inputs], joined along their outputs. Quantizing leaves `least_bits`."""

    def gated_weight(self, *pairs: Bf16) -> Weight:
        """From a gate and an up matrix, or those of each expert in turn."""

    def stacked_weight(self, *matrices: Bf16) -> Weight:
        """From each expert's down matrix."""

    def vector(self, values: NDArray[np.float32]) -> Vector: ...

    def cache(self, shape: AttentionShape, blocks: int) -> Cache: ...

    def embed(self, batch: Batch, embedding: Weight) -> Activation: ...

    def rotation(
        self,
        batch: Batch,
        shape: AttentionShape,
        frequencies: Vector,
        magnitude: float = 1,
        axes: Records | None = None,
    ) -> Activation:
        """With `axes`, each frequency follows its `Axis` of the batch's places, not the row's position."""

    def project_qkv(
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Cache,
        hidden: Activation,
        norm: Norm,
        weights: Qkv,
        rotation: Activation,
    ) -> Activation:
        """Caches the keys and values, and returns rows that start with the queries."""

    def attend(
        self, batch: Batch, shape: AttentionShape, cache: Cache, qkv: Activation, *, causal: bool = True
    ) -> Activation: ...

    def add_projection(
        self, batch: Batch, hidden: Activation, values: Activation, projection: Weight
    ) -> Activation: ...

    def project(self, batch: Batch, values: Activation, projection: Weight) -> Activation: ...

    def layer_norm(self, batch: Batch, values: Activation, norm: Norm, shift: Vector) -> Activation: ...

    def add_bias(
        self, batch: Batch, values: Activation, bias: Vector, *, gelu: Gelu = Gelu.NONE
    ) -> Activation: ...

    def add_gated_mlp(
        self, batch: Batch, hidden: Activation, norm: Norm, gate_up: Weight, down: Weight
    ) -> Activation: ...

    def add_experts(
        self,
        batch: Batch,
        hidden: Activation,
        norm: Norm,
        router: Router,
        gate_up: Weight,
        down: Weight,
        vision: VisionExperts | None = None,
    ) -> Activation: ...

    def logits(
        self, picks: Records, hidden: Activation, norm: Norm, head: Weight, better_head: Weight = None
    ) -> Activation:
        """For a guess, the likeliest tokens may be scored again with a better copy of the head."""
