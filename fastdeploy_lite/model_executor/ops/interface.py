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
    state_rows: Records | None = None  # of STATE_ROW, one for each row, where there are recurrent layers


def make_batch(
    device: Device, *sequences: tuple[Sequence[int], int, Sequence[int]], lone_rows: int = 0
) -> Batch:
    """Each sequence is its tokens, their first position, and its blocks. The nth has the nth state."""
    rows: list[tuple[int, int, int]] = []
    states: list[tuple[int, int, int, int]] = []
    blocks: list[int] = []
    for state, (tokens, start, own) in enumerate(sequences):
        states += [(state, start + len(tokens) - 1, layout.NO_SNAPSHOT, layout.NO_SNAPSHOT)] * len(tokens)
        rows += [(token, start + i, len(blocks)) for i, token in enumerate(tokens)]
        blocks.extend(own)
    arrays = np.array(rows, layout.ROW), np.array(blocks, layout.INDEX)
    state_rows = Records.of(device, np.array(states, layout.STATE_ROW))
    return Batch(
        Records.of(device, arrays[0]), Records.of(device, arrays[1]), lone_rows, state_rows=state_rows
    )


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


class DeltaShape(NamedTuple):
    """Of a gated delta-rule layer. custom_ops/common/delta_rule.h explains its state."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution
    pending: int = 1  # the most rows of a sequence that may be computed again

    @property
    def outputs(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.outputs

    @property
    def snapshot_bytes(self) -> int:
        return 4 * (self.outputs * self.key_dim + (self.taps - 1) * self.channels)

    @property
    def state_bytes(self) -> int:
        padding = CONSTANTS["kStatePadding"]
        updates = padding + self.pending * (self.key_dim + self.value_dim + padding)
        return self.snapshot_bytes + 4 * (self.pending * self.channels + self.value_heads * updates)


class States(NamedTuple):
    """A recurrent layer's cache."""

    live: Any  # one for each running sequence
    snapshots: Any


class Norm(NamedTuple):
    scale: Vector  # project_qkv takes None for no norm
    epsilon: float


class Qkv(NamedTuple):
    projection: Weight
    rotate: bool
    bias: Vector = None
    head_norms: Vector = None  # RMSNorm's scales for a query head, then for a key head


class DeltaWeights(NamedTuple):
    filter: Activation  # [taps, channels]
    rates: Vector  # each head's rate of decay, and then each head's bias for its time step
    norm: Norm  # of each head's output


class Router(NamedTuple):
    gates: Activation  # [experts, hidden], in fp32. A further row weighs the shared experts, by its sigmoid
    bias: Vector  # steers the choice, but not the weights
    chosen: int
    shared: int  # experts after the routed ones, which every token takes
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

    def states(self, shape: DeltaShape, live: int, snapshots: int) -> States: ...

    def hidden_cache(self, width: int, block_size: int, blocks: int) -> Cache: ...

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
        self,
        batch: Batch,
        shape: AttentionShape,
        cache: Cache,
        qkv: Activation,
        *,
        causal: bool = True,
        skip_first: bool = False,
    ) -> Activation:
        """With `skip_first`, no row is at position 0 or sees it."""

    def delta_rule(
        self,
        batch: Batch,
        shape: DeltaShape,
        states: States,
        projected: Activation,
        controls: Activation,
        weights: DeltaWeights,
    ) -> Activation:
        """`projected` has queries, keys, values and output gates; `controls` strengths and time steps."""

    def gate(self, batch: Batch, values: Activation, gates: Activation) -> Activation:
        """Multiplies by their sigmoids."""

    def keep_hidden(
        self, batch: Batch, block_size: int, cache: Cache, hidden: Activation, norm: Norm
    ) -> None: ...

    def recall_hidden(self, batch: Batch, block_size: int, cache: Cache) -> Activation:
        """What was kept at the position before each row's, or zeros at position 0."""

    def add_projection(
        self,
        batch: Batch,
        hidden: Activation,
        values: Activation,
        projection: Weight,
        norm: Norm | None = None,
    ) -> Activation: ...

    def project(
        self, batch: Batch, values: Activation, projection: Weight, norm: Norm | None = None
    ) -> Activation:
        """Leaves its `values` alone, and the last results of other widths."""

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
