"""The one decoder that every family runs on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import FAMILIES, Experts, ModelConfig
from fastdeploy_lite.model_executor.models.places import rope_axes
from fastdeploy_lite.model_executor.models.vision_config import ErnieVision
from fastdeploy_lite.model_executor.models.weights import Mlp, Weights
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Batch,
    Cache,
    Norm,
    Ops,
    Qkv,
    Router,
    VisionExperts,
    Weight,
)

# No later layer averages out an error in the embedding's or the head's weights.
VOCABULARY_BITS = 8


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Qkv
    output: Weight
    mlp_norm: Norm
    router: Router | None  # with one, the two weights below hold every expert
    gate_up: Weight
    down: Weight
    vision_experts: VisionExperts | None


class Decoder:
    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Ops,
        block_size: int,
        drafts_for: "Decoder | None" = None,
    ) -> None:
        """A draft model borrows the embedding and the head of the model that it `drafts_for`."""
        self._ops = ops
        self._config = config
        self._weights = weights = Weights(config, checkpoint)
        self.shape = AttentionShape(
            kv_heads=config.num_key_value_heads,
            heads=config.num_attention_heads,
            head_dim=config.head_dim,
            block_size=block_size,
        )
        self._embedding: Weight
        self._head: Weight
        self._better_head = drafts_for._head if drafts_for else None
        if drafts_for:
            self._embedding = drafts_for._embedding
            self._head = ops.weight(weights.embedding() if config.tie_word_embeddings else weights.head())
        else:
            self._head = self._embedding = ops.weight(weights.embedding(), least_bits=VOCABULARY_BITS)
            if not config.tie_word_embeddings:
                self._head = ops.weight(weights.head(), least_bits=VOCABULARY_BITS)
        self._layers = [self._load_layer(index) for index in range(config.num_hidden_layers)]
        self._final_norm = self._load_norm("norm")
        self._frequencies = ops.vector(config.rope.frequencies(config.head_dim))
        vision = config.vision
        self._axes = Records.of(ops.device, rope_axes(vision)) if isinstance(vision, ErnieVision) else None

    def new_caches(self, blocks: int) -> list[Cache]:
        return [self._ops.cache(self.shape, blocks) for _ in self._layers]

    def forward(
        self, batch: Batch, caches: list[Cache], images: Iterable[tuple[int, NDArray[np.float32]]] = ()
    ) -> Activation:
        """`images` has the embeddings that replace those of image tokens, each with its first row."""
        ops, shape = self._ops, self.shape
        hidden = ops.embed(batch, self._embedding)
        for row, embeddings in images:
            hidden = ops.overwrite(hidden, row, embeddings)
        rotation = ops.rotation(batch, shape, self._frequencies, self._config.rope.magnitude, self._axes)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.project_qkv(batch, shape, cache, hidden, layer.attention_norm, layer.qkv, rotation)
            hidden = ops.add_projection(batch, hidden, ops.attend(batch, shape, cache, qkv), layer.output)
            if layer.router:
                hidden = ops.add_experts(
                    batch,
                    hidden,
                    layer.mlp_norm,
                    layer.router,
                    layer.gate_up,
                    layer.down,
                    layer.vision_experts,
                )
            else:
                hidden = ops.add_gated_mlp(batch, hidden, layer.mlp_norm, layer.gate_up, layer.down)
        return hidden

    def logits(self, picks: Records, hidden: Activation) -> Activation:
        return self._ops.logits(picks, hidden, self._final_norm, self._head, self._better_head)

    def _load_norm(self, name: str) -> Norm:
        scale = self._weights.vector(f"{name}.weight", self._config.hidden_size)
        return Norm(scale=self._ops.vector(scale), epsilon=self._config.rms_norm_eps)

    def _load_layer(self, index: int) -> Layer:
        ops, config, name = self._ops, self._config, f"layers.{index}"
        router = vision_experts = None
        if config.experts and config.experts.layers[index]:
            router, gate_up, down = self._load_experts(f"{name}.mlp", config.experts)
            if config.experts.vision_inner_size:
                gates, bias, mlps = self._weights.routed(f"{name}.mlp", config.experts, vision=True)
                gate_ups, downs = self._stack(mlps)
                vision_experts = VisionExperts(
                    gates=ops.activation(gates), bias=ops.vector(bias), gate_up=gate_ups, down=downs
                )
        else:
            gate, up, narrowing = self._weights.mlp(f"{name}.mlp", config.intermediate_size)
            gate_up, down = ops.gated_weight(gate, up), ops.weight(narrowing)
        context = self.shape.heads * config.head_dim
        return Layer(
            attention_norm=self._load_norm(f"{name}.input_layernorm"),
            qkv=self._load_qkv(f"{name}.self_attn", rotate=config.rope_layers[index]),
            output=ops.weight(self._weights.linear(f"{name}.self_attn.o_proj", config.hidden_size, context)),
            mlp_norm=self._load_norm(f"{name}.post_attention_layernorm"),
            router=router,
            gate_up=gate_up,
            down=down,
            vision_experts=vision_experts,
        )

    def _load_qkv(self, name: str, *, rotate: bool) -> Qkv:
        ops, weights, family = self._ops, self._weights, FAMILIES[self._config.family]
        qkv = Qkv(projection=ops.weight(*weights.qkv(name)), rotate=rotate)
        if family.qkv_bias:
            qkv = qkv._replace(bias=ops.vector(weights.qkv_bias(name)))
        if family.qk_norm:
            scales = [weights.vector(f"{name}.{part}_norm.weight", self.shape.head_dim) for part in "qk"]
            qkv = qkv._replace(head_norms=ops.vector(np.concatenate(scales)))
        return qkv

    def _load_experts(self, name: str, experts: Experts) -> tuple[Router, Weight, Weight]:
        ops, weights, inner = self._ops, self._weights, experts.inner_size
        gates, bias, mlps = weights.routed(name, experts)
        if experts.shared:
            # They are stored as one wide MLP, which is the sum of its slices.
            gate, up, down = weights.mlp(f"{name}.shared_experts", inner * experts.shared)
            cuts = [slice(first, first + inner) for first in range(0, len(gate), inner)]
            mlps += [(gate[cut], up[cut], np.ascontiguousarray(down[:, cut])) for cut in cuts]
        router = Router(
            gates=ops.activation(gates),
            bias=ops.vector(bias),
            chosen=experts.chosen,
            shared=experts.shared,
            normalize=experts.normalize,
        )
        return router, *self._stack(mlps)

    def _stack(self, mlps: list[Mlp]) -> tuple[Weight, Weight]:
        gate_up = self._ops.gated_weight(*(matrix for gate, up, _ in mlps for matrix in (gate, up)))
        return gate_up, self._ops.stacked_weight(*(down for _, _, down in mlps))
