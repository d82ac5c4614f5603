"""A checkpoint's head for multi-token prediction: one more layer, which drafts the next token from a token
and the hidden state before it.

Its keys and values are cached at that token's position, so a block still depends on no later token. Hidden
states are cached in the blocks too. Like the draft model, the head then needs nothing but the cache, and
writes only positions that the real model overwrites. Position 0 follows no hidden state, and is skipped.
"""

import numpy as np

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder, Images
from fastdeploy_lite.model_executor.models.families import FAMILIES, ModelConfig
from fastdeploy_lite.model_executor.models.layers import Attention, CacheSize, load_feed_forward
from fastdeploy_lite.model_executor.models.weights import Weights
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import Activation, Batch, Cache, Ops


def has_mtp_head(config: ModelConfig, checkpoint: Checkpoint) -> bool:
    """A fine-tuned checkpoint often keeps the option in config.json, and loses the tensors."""
    names = FAMILIES[config.family].mtp
    return names is not None and f"{names.fusion}.weight" in Weights(config, checkpoint, names.prefix)


class MtpHead:
    reads_ahead = False  # each row starts from the result of the last

    def __init__(self, decoder: Decoder, checkpoint: Checkpoint, head_ops: Ops | None) -> None:
        """`head_ops` makes its own small copy of the output head. Without, it borrows the decoder's."""
        ops, config, shape = decoder.parts.ops, decoder.parts.config, decoder.parts.attention
        names, width = FAMILIES[config.family].mtp, config.hidden_size
        assert names
        weights = Weights(config, checkpoint, names.prefix)
        parts = decoder.parts._replace(weights=weights)
        self._ops, self._decoder, self._width, self._block_size = ops, decoder, width, shape.block_size
        self._embedding_norm, self._hidden_norm = (
            parts.norm(names.embedding_norm),
            parts.norm(names.hidden_norm),
        )
        halves = np.split(weights.linear(names.fusion, width, 2 * width), 2, axis=1)
        self._from_embedding, self._from_hidden = (ops.weight(half.copy()) for half in halves)
        self._attention = Attention(parts, names.layer, skip_first=True)
        has_experts = f"{names.layer}.mlp.gate.weight" in weights
        self._feed_forward = load_feed_forward(parts, names.layer, has_experts=has_experts)
        self._final_norm = parts.norm("norm")
        self._heads = (
            (head_ops.weight(decoder.parts.weights.head()), decoder.head) if head_ops else (decoder.head,)
        )
        self.block_bytes = shape.block_bytes + 2 * shape.block_size * width

    def new_caches(self, size: CacheSize) -> list[Cache]:
        """They go after the decoder's."""
        hidden = self._ops.hidden_cache(self._width, self._block_size, size.blocks)
        return [self._attention.new_cache(size), hidden]

    def follow(self, batch: Batch, caches: list[Cache], hidden: Activation, images: Images = ()) -> None:
        """Caches what it needs of rows that the decoder has computed. `hidden` is used up."""
        self._ops.keep_hidden(batch, self._block_size, caches[-1], hidden, self._decoder.final_norm)
        self._attention.project(batch, caches[-2], *self._fuse(batch, caches, images))

    def forward(self, batch: Batch, caches: list[Cache], images: Images = ()) -> Activation:
        hidden = self._attention.add(batch, caches[-2], *self._fuse(batch, caches, images))
        hidden = self._feed_forward.add(batch, hidden)
        self._ops.keep_hidden(batch, self._block_size, caches[-1], hidden, self._final_norm)
        return hidden

    def logits(self, picks: Records, hidden: Activation) -> Activation:
        return self._ops.logits(picks, hidden, self._final_norm, *self._heads)

    def _fuse(self, batch: Batch, caches: list[Cache], images: Images) -> tuple[Activation, Activation]:
        ops = self._ops
        embedded, rotation = self._decoder.embed(batch, images)
        fused = ops.project(batch, embedded, self._from_embedding, self._embedding_norm)
        before = ops.recall_hidden(batch, self._block_size, caches[-1])
        return ops.add_projection(batch, fused, before, self._from_hidden, self._hidden_norm), rotation
