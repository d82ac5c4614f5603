"""The one decoder that every family runs on."""

from collections.abc import Hashable, Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import ModelConfig
from fastdeploy_lite.model_executor.models.layers import CacheSize, Parts, load_feed_forward, load_mixer
from fastdeploy_lite.model_executor.models.places import rope_axes
from fastdeploy_lite.model_executor.models.weights import Weights
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import (
    Activation,
    AttentionShape,
    Batch,
    Cache,
    DeltaShape,
    Ops,
    Weight,
)

# No later layer averages out an error in the embedding's or the head's weights.
VOCABULARY_BITS = 8

Images = Iterable[tuple[int, NDArray[np.float32]]]  # what replaces the embeddings from each of these rows on


class Model(Hashable, Protocol):
    """What a runner computes: the real model, or one that drafts for it from the same cache."""

    reads_ahead: bool  # a pass may have several rows of one sequence

    def forward(self, batch: Batch, caches: list[Cache], images: Images = ()) -> Activation: ...

    def logits(self, picks: Records, hidden: Activation) -> Activation: ...


class Decoder:
    reads_ahead = True

    def __init__(
        self,
        config: ModelConfig,
        checkpoint: Checkpoint,
        ops: Ops,
        block_size: int,
        pending: int = 1,
        drafts_for: "Decoder | None" = None,
    ) -> None:
        """Up to `pending` of a sequence's last rows may be computed again. A draft model borrows the
        embedding and the head of the model that it `drafts_for`."""
        self._ops = ops
        self._config = config
        weights = Weights(config, checkpoint)
        attention = AttentionShape(
            kv_heads=config.num_key_value_heads,
            heads=config.num_attention_heads,
            head_dim=config.head_dim,
            block_size=block_size,
        )
        delta = None
        if rule := config.delta_rule:
            delta = DeltaShape(
                key_heads=rule.linear_num_key_heads,
                value_heads=rule.linear_num_value_heads,
                key_dim=rule.linear_key_head_dim,
                value_dim=rule.linear_value_head_dim,
                taps=rule.linear_conv_kernel_dim,
                pending=pending,
            )
        self.parts = parts = Parts(ops, config, weights, attention, delta)
        self._embedding: Weight
        self.head: Weight
        self._better_head = drafts_for.head if drafts_for else None
        if drafts_for:
            self._embedding, self.head = drafts_for._embedding, ops.weight(weights.head())
        else:
            self.head = self._embedding = ops.weight(weights.embedding(), least_bits=VOCABULARY_BITS)
            if not config.tie_word_embeddings:
                self.head = ops.weight(weights.head(), least_bits=VOCABULARY_BITS)
        self._layers = [
            (
                load_mixer(parts, f"layers.{index}", spec),
                load_feed_forward(parts, f"layers.{index}", has_experts=spec.has_experts),
            )
            for index, spec in enumerate(config.layers)
        ]
        self.final_norm = parts.norm("norm")
        still = (0, (config.head_dim - config.rotary_dim) // 2)
        self._frequencies = ops.vector(np.pad(config.rope.frequencies(config.rotary_dim), still))
        self._axes = (
            Records.of(ops.device, np.pad(rope_axes(config.placed), still)) if config.placed else None
        )

        recurrent = sum(spec.mixer == "linear_attention" for spec in config.layers)
        self.block_bytes = (len(config.layers) - recurrent) * attention.block_bytes
        self.state_bytes = recurrent * delta.state_bytes if delta else 0
        self.snapshot_bytes = recurrent * delta.snapshot_bytes if delta else 0

    def new_caches(self, size: CacheSize) -> list[Cache]:
        return [mixer.new_cache(size) for mixer, _ in self._layers]

    def embed(self, batch: Batch, images: Images) -> tuple[Activation, Activation]:
        """The rows' first hidden states, and their rotations."""
        ops, magnitude = self._ops, self._config.rope.magnitude
        hidden = ops.embed(batch, self._embedding)
        for row, embeddings in images:
            hidden = ops.overwrite(hidden, row, embeddings)
        return hidden, ops.rotation(batch, self.parts.attention, self._frequencies, magnitude, self._axes)

    def forward(self, batch: Batch, caches: list[Cache], images: Images = ()) -> Activation:
        """Any caches after the layers' are an MTP head's."""
        hidden, rotation = self.embed(batch, images)
        for (mixer, feed_forward), cache in zip(self._layers, caches, strict=False):
            hidden = feed_forward.add(batch, mixer.add(batch, cache, hidden, rotation))
        return hidden

    def logits(self, picks: Records, hidden: Activation) -> Activation:
        return self._ops.logits(picks, hidden, self.final_norm, self.head, self._better_head)
