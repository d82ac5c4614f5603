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


def _head_order(config: ModelConfig) -> NDArray[np.integer]:
    """Scores are the same for any order of a head's dimensions, so one kind of RoPE serves all: this order
    puts those that turn together half a head apart."""
    turned, still = np.split(np.arange(config.head_dim), [config.rotary_dim])
    pairs = turned.reshape(-1, 2).T if FAMILIES[config.family].adjacent_rope else turned.reshape(2, -1)
    return np.concatenate([pairs, still.reshape(2, -1)], 1).ravel()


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

    def convolution(self, name: str, *shape: int) -> Bf16:
        """One whose windows do not overlap is a matrix."""
        return self._checkpoint.bf16(f"{self._prefix}.{name}.weight", *shape).reshape(shape[0], -1)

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

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, prefix: str | None = None) -> None:
        super().__init__(checkpoint, prefix or _prefix_of(checkpoint, DECODER_PREFIXES, "norm.weight"))
        self._config = config
        self._family = FAMILIES[config.family]
        self._head_order = _head_order(config)

    def norm(self, name: str, size: int) -> NDArray[np.float32]:
        return self.vector(f"{name}.weight", size) + np.float32(self._family.centered_norms)

    def embedding(self) -> Bf16:
        name = f"{self._prefix}.embed_tokens.weight"
        return self._checkpoint.bf16(name, self._config.vocab_size, self._config.hidden_size)

    def head(self) -> Bf16:
        if self._config.tie_word_embeddings:
            return self.embedding()
        return self._matrix("lm_head.weight", self._config.vocab_size, self._config.hidden_size)

    def qkv(self, attention: str) -> list[Bf16]:
        """Queries, keys and values, and then any gates for the outputs."""
        hidden, head_dim, sizes = self._config.hidden_size, self._config.head_dim, self._qkv_sizes()
        if f"{attention}.qkv_proj.weight" in self:
            parts = self._split_qkv(self.linear(f"{attention}.qkv_proj", sum(sizes), hidden))
        else:
            parts = [
                self.linear(f"{attention}.{name}_proj", size, hidden)
                for name, size in zip("qkv", sizes, strict=True)
            ]
        if self._family.gated_attention:
            both = parts[0].reshape(-1, 2, head_dim, hidden)
            parts = [both[:, 0], *parts[1:], both[:, 1].reshape(-1, hidden)]
        if self._family.gated_attention or (np.diff(self._head_order) != 1).any():
            heads = (part.reshape(-1, head_dim, hidden) for part in parts[:2])
            parts[:2] = [part.take(self._head_order, 1).reshape(-1, hidden) for part in heads]
        return parts

    def head_norms(self, attention: str) -> NDArray[np.float32]:
        scales = (self.norm(f"{attention}.{part}_norm", self._config.head_dim) for part in "qk")
        return np.concatenate([scale[self._head_order] for scale in scales])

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
        if f"{mlp}.text_moe.gate.weight" in self:  # as transformers holds ERNIE-VL's experts in memory
            bank = f"{mlp}.{'vision' if vision else 'text'}_moe"
            bias = self.vector(f"{bank}.gate.moe_statics.e_score_correction_bias", 1, count)[0]
            return Routed(
                self.vector(f"{bank}.gate.weight", count, hidden),
                bias,
                self._experts(bank, range(count), inner),
            )
        router = f"{mlp}.gate.weight_1" if vision else f"{mlp}.gate.weight"
        # ERNIE-VL's routers are [inputs, outputs] in its -PT checkpoints too.
        if self._transposed or banks > 1:
            gates = np.ascontiguousarray(self.vector(router, hidden, count).T)
        else:
            gates = self.vector(router, count, hidden)
        if experts.gates_shared:
            gates = np.concatenate([gates, self.vector(f"{mlp}.shared_expert_gate.weight", 1, hidden)])
        bias = np.zeros(count, np.float32)
        if experts.selection_bias:
            bias = self.vector(f"{mlp}.moe_statics.e_score_correction_bias", banks, count)[int(vision)]
        return Routed(gates, bias, self._experts(mlp, range(count * vision, count * (vision + 1)), inner))

    def shared(self, mlp: str, experts: Experts) -> list[Mlp]:
        """They are stored as one wide MLP, which is the sum of its slices."""
        if not experts.shared:
            return []
        inner, name = experts.inner_size, "shared_expert" if experts.gates_shared else "shared_experts"
        gate, up, down = self.mlp(f"{mlp}.{name}", inner * experts.shared)
        cuts = [slice(first, first + inner) for first in range(0, len(gate), inner)]
        return [(gate[cut], up[cut], np.ascontiguousarray(down[:, cut])) for cut in cuts]

    def _experts(self, bank: str, numbers: range, inner: int) -> list[Mlp]:
        """They have their own tensors, or two for all."""
        if f"{bank}.experts.gate_up_proj" not in self:
            return [self.mlp(f"{bank}.experts.{number}", inner) for number in numbers]
        hidden, experts = self._config.hidden_size, f"{self._prefix}.{bank}.experts"
        gate_ups = self._checkpoint.bf16(f"{experts}.gate_up_proj", len(numbers), 2 * inner, hidden)
        downs = self._checkpoint.bf16(f"{experts}.down_proj", len(numbers), hidden, inner)
        return [(both[:inner], both[inner:], down) for both, down in zip(gate_ups, downs, strict=True)]

    def _qkv_sizes(self) -> tuple[int, int, int]:
        keys = self._config.num_key_value_heads * self._config.head_dim
        queries = self._config.num_attention_heads * self._config.head_dim
        return queries * (2 if self._family.gated_attention else 1), keys, keys

    def _split_qkv(self, fused: NDArray[np.generic]) -> list[NDArray[Any]]:
        """ERNIE has all queries, all keys, all values. PaddleNLP has those of each KV head in turn."""
        groups = 1 if self._prefix == "ernie" else self._config.num_key_value_heads
        cuts = np.cumsum(self._qkv_sizes()[:2]) // groups
        parts = np.split(fused.reshape(groups, -1, *fused.shape[1:]), cuts, axis=1)
        return [part.reshape(-1, *fused.shape[1:]) for part in parts]
