"""A decoder's tensors, from a checkpoint in transformers' layout or in Paddle's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import FAMILIES, ModelConfig
from fastdeploy_lite.model_executor.ops.device import Bf16

# Paddle's checkpoints are named for their family, and store a matrix as [inputs, outputs].
PADDLE_PREFIXES = ("ernie", "llama", "qwen2", "qwen3")


class Weights:
    """Every matrix comes as [outputs, inputs]. Names are transformers', without the prefix."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        self._config = config
        self._checkpoint = checkpoint
        text = "model.text_model" if config.vision else "model"
        self._prefix = next((name for name in PADDLE_PREFIXES if f"{name}.norm.weight" in checkpoint), text)
        self._transposed = self._prefix != text

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._checkpoint.floats(f"{self._prefix}.{name}", *shape)

    def embedding(self) -> Bf16:
        name = f"{self._prefix}.embed_tokens.weight"
        return self._checkpoint.bf16(name, self._config.vocab_size, self._config.hidden_size)

    def head(self) -> Bf16:
        return self._matrix("lm_head.weight", self._config.vocab_size, self._config.hidden_size)

    def linear(self, name: str, outputs: int, inputs: int) -> Bf16:
        return self._matrix(f"{self._prefix}.{name}.weight", outputs, inputs)

    def qkv(self, attention: str) -> list[Bf16]:
        hidden, sizes = self._config.hidden_size, self._qkv_sizes()
        if self._has(f"{attention}.qkv_proj.weight"):
            parts = self._split_qkv(self.linear(f"{attention}.qkv_proj", sum(sizes), hidden))
        else:
            parts = [
                self.linear(f"{attention}.{name}_proj", size, hidden)
                for name, size in zip("qkv", sizes, strict=True)
            ]
        if FAMILIES[self._config.family].adjacent_rope:
            # Scores are the same for any order of a head's dimensions, so one kind of RoPE serves all.
            pairs = (part.reshape(-1, self._config.head_dim // 2, 2, hidden) for part in parts[:2])
            parts[:2] = [part.swapaxes(1, 2).reshape(-1, hidden) for part in pairs]
        return parts

    def qkv_bias(self, attention: str) -> NDArray[np.float32]:
        sizes = self._qkv_sizes()
        if self._has(f"{attention}.qkv_proj.bias"):
            return np.concatenate(self._split_qkv(self.vector(f"{attention}.qkv_proj.bias", sum(sizes))))
        return np.concatenate(
            [self.vector(f"{attention}.{n}_proj.bias", size) for n, size in zip("qkv", sizes, strict=True)]
        )

    def mlp(self, name: str, inner: int) -> tuple[Bf16, Bf16, Bf16]:
        """Gate, up and down. Despite the name up_gate_proj, the gate comes first in it too."""
        hidden = self._config.hidden_size
        down = self.linear(f"{name}.down_proj", hidden, inner)
        for fused in ("up_gate_proj", "gate_up_fused_proj"):
            if self._has(f"{name}.{fused}.weight"):
                both = self.linear(f"{name}.{fused}", 2 * inner, hidden)
                return both[:inner], both[inner:], down
        return (
            self.linear(f"{name}.gate_proj", inner, hidden),
            self.linear(f"{name}.up_proj", inner, hidden),
            down,
        )

    def router(self, mlp: str, experts: int) -> NDArray[np.float32]:
        shape = (experts, self._config.hidden_size)
        if self._transposed:
            return np.ascontiguousarray(self.vector(f"{mlp}.gate.weight", *shape[::-1]).T)
        return self.vector(f"{mlp}.gate.weight", *shape)

    def _has(self, name: str) -> bool:
        return f"{self._prefix}.{name}" in self._checkpoint

    def _matrix(self, name: str, outputs: int, inputs: int) -> Bf16:
        if not self._transposed:
            return self._checkpoint.bf16(name, outputs, inputs)
        stored, matrix = self._checkpoint.bf16(name, inputs, outputs), np.empty((outputs, inputs), np.uint16)
        for first in range(0, inputs, 64):  # in strips that stay in the processor's cache
            matrix[:, first : first + 64] = stored[first : first + 64].T
        return matrix

    def _qkv_sizes(self) -> tuple[int, int, int]:
        keys = self._config.num_key_value_heads * self._config.head_dim
        return self._config.num_attention_heads * self._config.head_dim, keys, keys

    def _split_qkv(self, fused: NDArray[np.generic]) -> list[NDArray[Any]]:
        """ERNIE has all queries, all keys, all values. PaddleNLP has those of each KV head in turn."""
        groups = 1 if self._prefix == "ernie" else self._config.num_key_value_heads
        cuts = np.cumsum(self._qkv_sizes()[:2]) // groups
        parts = np.split(fused.reshape(groups, -1, *fused.shape[1:]), cuts, axis=1)
        return [part.reshape(-1, *fused.shape[1:]) for part in parts]
