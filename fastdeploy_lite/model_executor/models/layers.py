"""A decoder's layer: a mixer of tokens with its own kind of cache, and then a feed-forward part."""

from typing import NamedTuple

import numpy as np

from fastdeploy_lite.model_executor.models.families import FAMILIES, Experts, LayerSpec, ModelConfig
from fastdeploy_lite.model_executor.models.weights import Mlp, Weights
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Batch,
    Cache,
    DeltaShape,
    DeltaWeights,
    Norm,
    Ops,
    Qkv,
    Router,
    States,
    VisionExperts,
    Weight,
)


class CacheSize(NamedTuple):
    blocks: int
    states: int = 1  # of recurrent layers: one for each sequence that runs at once
    snapshots: int = 1


class Parts(NamedTuple):
    """What layers are made from."""

    ops: Ops
    config: ModelConfig
    weights: Weights
    attention: AttentionShape
    delta: DeltaShape | None

    def norm(self, name: str) -> Norm:
        scale = self.weights.norm(name, self.config.hidden_size)
        return Norm(scale=self.ops.vector(scale), epsilon=self.config.rms_norm_eps)


class Attention:
    def __init__(self, parts: Parts, layer: str, *, rotates: bool = True, skip_first: bool = False) -> None:
        ops, config, weights, shape, _ = parts
        name, family = f"{layer}.self_attn", FAMILIES[config.family]
        self._ops, self._shape, self._skip_first = ops, shape, skip_first
        self._norm = parts.norm(f"{layer}.input_layernorm")
        queries, keys, values, *gates = weights.qkv(name)
        self._qkv = Qkv(
            projection=ops.weight(queries, keys, values),
            rotate=rotates,
            bias=ops.vector(weights.qkv_bias(name)) if family.qkv_bias else None,
            head_norms=ops.vector(weights.head_norms(name)) if family.qk_norm else None,
        )
        self._gates = ops.weight(*gates) if gates else None
        self._output = ops.weight(weights.linear(f"{name}.o_proj", config.hidden_size, len(queries)))

    def new_cache(self, size: CacheSize) -> Cache:
        return self._ops.cache(self._shape, size.blocks)

    def project(self, batch: Batch, cache: Cache, hidden: Activation, rotation: Activation) -> Activation:
        """All that later tokens need of these."""
        return self._ops.project_qkv(batch, self._shape, cache, hidden, self._norm, self._qkv, rotation)

    def add(self, batch: Batch, cache: Cache, hidden: Activation, rotation: Activation) -> Activation:
        ops, qkv = self._ops, self.project(batch, cache, hidden, rotation)
        context = ops.attend(batch, self._shape, cache, qkv, skip_first=self._skip_first)
        if self._gates is not None:
            context = ops.gate(batch, context, ops.project(batch, hidden, self._gates, self._norm))
        return ops.add_projection(batch, hidden, context, self._output)


class GatedDeltaRule:
    def __init__(self, parts: Parts, layer: str) -> None:
        ops, config, weights, _, shape = parts
        assert shape
        name, hidden, heads = f"{layer}.linear_attn", config.hidden_size, shape.value_heads
        self._ops, self._shape = ops, shape
        self._norm = parts.norm(f"{layer}.input_layernorm")
        self._inputs = ops.weight(
            weights.linear(f"{name}.in_proj_qkv", shape.channels, hidden),
            weights.linear(f"{name}.in_proj_z", shape.outputs, hidden),
        )
        # An error in a decay is compounded at every token, and these weights are few.
        controls = (weights.linear(f"{name}.in_proj_{part}", heads, hidden) for part in "ba")
        self._controls = ops.weight(*controls, least_bits=8)
        rates = np.exp(weights.vector(f"{name}.A_log", heads)), weights.vector(f"{name}.dt_bias", heads)
        self._weights = DeltaWeights(
            filter=ops.activation(
                weights.vector(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)[:, 0].T
            ),
            rates=ops.vector(np.concatenate(rates)),
            norm=Norm(
                ops.vector(weights.vector(f"{name}.norm.weight", shape.value_dim)), config.rms_norm_eps
            ),
        )
        self._output = ops.weight(weights.linear(f"{name}.out_proj", hidden, shape.outputs))

    def new_cache(self, size: CacheSize) -> States:
        return self._ops.states(self._shape, size.states, size.snapshots)

    def add(self, batch: Batch, cache: States, hidden: Activation, rotation: Activation) -> Activation:
        ops = self._ops
        projected, controls = (
            ops.project(batch, hidden, each, self._norm) for each in (self._inputs, self._controls)
        )
        context = ops.delta_rule(batch, self._shape, cache, projected, controls, self._weights)
        return ops.add_projection(batch, hidden, context, self._output)


class DenseMlp:
    def __init__(self, parts: Parts, layer: str) -> None:
        self._ops = ops = parts.ops
        self._norm = parts.norm(f"{layer}.post_attention_layernorm")
        gate, up, down = parts.weights.mlp(f"{layer}.mlp", parts.config.intermediate_size)
        self._gate_up, self._down = ops.gated_weight(gate, up), ops.weight(down)

    def add(self, batch: Batch, hidden: Activation) -> Activation:
        return self._ops.add_gated_mlp(batch, hidden, self._norm, self._gate_up, self._down)


class ExpertMlps:
    def __init__(self, parts: Parts, layer: str, experts: Experts) -> None:
        self._ops = ops = parts.ops
        self._norm, name = parts.norm(f"{layer}.post_attention_layernorm"), f"{layer}.mlp"
        gates, bias, mlps = parts.weights.routed(name, experts)
        self._router = Router(
            gates=ops.activation(gates),
            bias=ops.vector(bias),
            chosen=experts.chosen,
            shared=experts.shared,
            normalize=experts.normalize,
        )
        self._bank = self._stack(mlps + parts.weights.shared(name, experts))
        self._vision = None
        if experts.vision_inner_size:
            gates, bias, mlps = parts.weights.routed(name, experts, vision=True)
            self._vision = VisionExperts(ops.activation(gates), ops.vector(bias), *self._stack(mlps))

    def add(self, batch: Batch, hidden: Activation) -> Activation:
        return self._ops.add_experts(batch, hidden, self._norm, self._router, *self._bank, self._vision)

    def _stack(self, mlps: list[Mlp]) -> tuple[Weight, Weight]:
        gate_up = self._ops.gated_weight(*(matrix for gate, up, _ in mlps for matrix in (gate, up)))
        return gate_up, self._ops.stacked_weight(*(down for _, _, down in mlps))


def load_mixer(parts: Parts, layer: str, spec: LayerSpec) -> Attention | GatedDeltaRule:
    if spec.mixer == "linear_attention":
        return GatedDeltaRule(parts, layer)
    return Attention(parts, layer, rotates=spec.rotates)


def load_feed_forward(parts: Parts, layer: str, *, has_experts: bool) -> DenseMlp | ExpertMlps:
    experts = parts.config.experts
    return ExpertMlps(parts, layer, experts) if experts and has_experts else DenseMlp(parts, layer)
