"""A model's tensors, from a checkpoint in transformers' layout or in Paddle's."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import FAMILIES, Experts, ModelConfig
from fastdeploy_lite.model_executor.ops.device import Bf16

# Paddle's checkpoints are named for their family, and store a matrix as [inputs, outputs].
PADDLE_PREFIXES = ("ernie", "llama", "qwen2", "qwen3")
DECODER_PREFIXES = ("model", "model.text_model", "model.language_model", *PADDLE_PREFIXES)

Mlp = tuple[Bf16, Bf16, Bf16]  # gate, up and down


class Routed(NamedTuple):
    gates: NDArray[np.float32]
    bias: NDArray[np.float32]
    mlps: list[Mlp]


def _prefix_of(checkpoint: Checkpoint, prefixes: Sequence[str], name: str) -> str:
    """The first stands in if none has the tensor, so that the error names a usual one."""
    return next((prefix for prefix in prefixes if f"{prefix}.{name}" in checkpoint), prefixes[0])


class Tensors:
    """Those under one prefix. Every matrix comes as [outputs, inputs]."""

    def __init__(self, checkpoint: Checkpoint, prefix: str) -> None:
        self._checkpoint = checkpoint
        self._prefix = prefix
        self._transposed = _prefix_of(checkpoint, DECODER_PREFIXES, "norm.weight") in PADDLE_PREFIXES

    @staticmethod
    def find(checkpoint: Checkpoint, prefixes: Sequence[str], name: str) -> "Tensors":
        return Tensors(checkpoint, _prefix_of(checkpoint, prefixes, name))

    def __contains__(self, name: str) -> bool:
        return f"{self._prefix}.{name}" in self._checkpoint

    def vector(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._checkpoint.floats(f"{self._prefix}.{name}", *shape)

    def linear(self, name: str, outputs: int, inputs: int) -> Bf16:
        return self._matrix(f"{self._prefix}.{name}.weight", outputs, inputs)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Bf16:
        if not self._transposed:
            return self._checkpoint.bf16(name, outputs, inputs)
        stored, matrix = self._checkpoint.bf16(name, inputs, outputs), np.empty((outputs, inputs), np.uint16)
        for first in range(0, inputs, 64):  # in strips that stay in the processor's cache
            matrix[:, first : first + 64] = stored[first : first + 64].T
        return matrix


class Weights(Tensors):
    """The decoder's. Names are transformers', without the prefix."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, _prefix_of(checkpoint, DECODER_PREFIXES, "norm.weight"))
        self._config = config

    def embedding(self) -> Bf16:
        name = f"{self._prefix}.embed_tokens.weight"
        return self._checkpoint.bf16(name, self._config.vocab_size, self._config.hidden_size)

    def head(self) -> Bf16:
        return self._matrix("lm_head.weight", self._config.vocab_size, self._config.hidden_size)

    def qkv(self, attention: str) -> list[Bf16]:
        hidden, sizes = self._config.hidden_size, self._qkv_sizes()
        if f"{attention}.qkv_proj.weight" in self:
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
        if f"{attention}.qkv_proj.bias" in self:
            return np.concatenate(self._split_qkv(self.vector(f"{attention}.qkv_proj.bias", sum(sizes))))
        return np.concatenate(
            [self.vector(f"{attention}.{n}_proj.bias", size) for n, size in zip("qkv", sizes, strict=True)]
        )

    def mlp(self, name: str, inner: int) -> Mlp:
        """Gate, up and down. Despite the name up_gate_proj, the gate comes first in it too."""
        hidden = self._config.hidden_size
        down = self.linear(f"{name}.down_proj", hidden, inner)
        for fused in ("up_gate_proj", "gate_up_fused_proj"):
            if f"{name}.{fused}.weight" in self:
                both = self.linear(f"{name}.{fused}", 2 * inner, hidden)
                return both[:inner], both[inner:], down
        return (
            self.linear(f"{name}.gate_proj", inner, hidden),
            self.linear(f"{name}.up_proj", inner, hidden),
            down,
        )

    def routed(self, mlp: str, experts: Experts, *, vision: bool = False) -> Routed:
        """Baidu numbers the vision experts after those for text, and gives their router the name weight_1."""
        count, hidden, banks = experts.count, self._config.hidden_size, 2 if experts.vision_inner_size else 1
        inner = (vision and experts.vision_inner_size) or experts.inner_size
        if f"{mlp}.text_moe.gate.weight" in self:
            return self._stacked(f"{mlp}.{'vision' if vision else 'text'}_moe", count, inner)
        router = f"{mlp}.gate.weight_1" if vision else f"{mlp}.gate.weight"
        # ERNIE-VL's routers are [inputs, outputs] in its -PT checkpoints too.
        if self._transposed or banks > 1:
            gates = np.ascontiguousarray(self.vector(router, hidden, count).T)
        else:
            gates = self.vector(router, count, hidden)
        bias = np.zeros(count, np.float32)
        if experts.selection_bias:
            bias = self.vector(f"{mlp}.moe_statics.e_score_correction_bias", banks, count)[int(vision)]
        first = count * vision
        return Routed(gates, bias, [self.mlp(f"{mlp}.experts.{first + i}", inner) for i in range(count)])

    def _stacked(self, bank: str, count: int, inner: int) -> Routed:
        """As transformers holds ERNIE-VL's experts in memory."""
        hidden, experts = self._config.hidden_size, f"{self._prefix}.{bank}.experts"
        gate_ups = self._checkpoint.bf16(f"{experts}.gate_up_proj", count, 2 * inner, hidden)
        downs = self._checkpoint.bf16(f"{experts}.down_proj", count, hidden, inner)
        return Routed(
            self.vector(f"{bank}.gate.weight", count, hidden),
            self.vector(f"{bank}.gate.moe_statics.e_score_correction_bias", 1, count)[0],
            [(both[:inner], both[inner:], down) for both, down in zip(gate_ups, downs, strict=True)],
        )

    def _qkv_sizes(self) -> tuple[int, int, int]:
        keys = self._config.num_key_value_heads * self._config.head_dim
        return self._config.num_attention_heads * self._config.head_dim, keys, keys

    def _split_qkv(self, fused: NDArray[np.generic]) -> list[NDArray[Any]]:
        """ERNIE has all queries, all keys, all values. PaddleNLP has those of each KV head in turn."""
        groups = 1 if self._prefix == "ernie" else self._config.num_key_value_heads
        cuts = np.cumsum(self._qkv_sizes()[:2]) // groups
        parts = np.split(fused.reshape(groups, -1, *fused.shape[1:]), cuts, axis=1)
        return [part.reshape(-1, *fused.shape[1:]) for part in parts]
