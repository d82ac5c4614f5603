"""The one decoder that every family runs on."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import ModelConfig
from fastdeploy_lite.model_executor.ops.device import Records, widen
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Batch,
    Cache,
    Norm,
    Ops,
    Weight,
)


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Norm
    qkv: Weight
    rotate: bool
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight


class Decoder:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, ops: Ops, block_size: int) -> None:
        self._ops = ops
        self._config = config
        self.shape = AttentionShape(
            config.num_key_value_heads, config.num_attention_heads, config.head_dim, block_size
        )
        table = (config.vocab_size, config.hidden_size)
        self._embedding = self._head = ops.weight(checkpoint.read("model.embed_tokens.weight", *table))
        if not config.tie_word_embeddings:
            self._head = ops.weight(checkpoint.read("lm_head.weight", *table))
        self._layers = [self._load_layer(checkpoint, index) for index in range(config.num_hidden_layers)]
        self._final_norm = self._load_norm(checkpoint, "model.norm")
        exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
        self._frequencies = ops.vector((1 / config.rope_theta**exponents).astype(np.float32))

    def new_caches(self, blocks: int) -> list[Cache]:
        return [self._ops.cache(self.shape, blocks) for _ in self._layers]

    def forward(self, batch: Batch, caches: list[Cache]) -> Activation:
        ops, shape = self._ops, self.shape
        hidden = ops.embed(batch, self._embedding)
        rotation = ops.rotation(batch, shape, self._frequencies)
        for layer, cache in zip(self._layers, caches, strict=True):
            qkv = ops.project_qkv(
                batch, shape, cache, hidden, layer.attention_norm, layer.qkv, rotation, layer.rotate
            )
            hidden = ops.add_projection(batch, hidden, ops.attend(batch, shape, cache, qkv), layer.output)
            hidden = ops.add_gated_mlp(batch, hidden, layer.mlp_norm, layer.gate_up, layer.down)
        return hidden

    def logits(self, picks: Records, hidden: Activation) -> Activation:
        return self._ops.logits(picks, hidden, self._final_norm, self._head)

    def _load_norm(self, checkpoint: Checkpoint, name: str) -> Norm:
        scale = widen(checkpoint.read(f"{name}.weight", self._config.hidden_size))
        return Norm(self._ops.vector(scale), self._config.rms_norm_eps)

    def _load_layer(self, checkpoint: Checkpoint, index: int) -> Layer:
        ops, config, prefix = self._ops, self._config, f"model.layers.{index}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = self.shape.heads * config.head_dim, self.shape.kv_heads * config.head_dim
        qkv = [
            checkpoint.read(f"{prefix}.self_attn.{name}_proj.weight", outputs, hidden)
            for name, outputs in (("q", queries), ("k", keys), ("v", keys))
        ]
        return Layer(
            attention_norm=self._load_norm(checkpoint, f"{prefix}.input_layernorm"),
            qkv=ops.weight(*qkv),
            rotate=config.rope_layers[index],
            output=ops.weight(checkpoint.read(f"{prefix}.self_attn.o_proj.weight", hidden, queries)),
            mlp_norm=self._load_norm(checkpoint, f"{prefix}.post_attention_layernorm"),
            gate_up=ops.gated_weight(
                checkpoint.read(f"{prefix}.mlp.gate_proj.weight", inner, hidden),
                checkpoint.read(f"{prefix}.mlp.up_proj.weight", inner, hidden),
            ),
            down=ops.weight(checkpoint.read(f"{prefix}.mlp.down_proj.weight", hidden, inner)),
        )
