"""RoPE's frequencies, with the scalings that stretch a model's context."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray


def plain_frequencies(theta: float, dimensions: int) -> NDArray[np.float32]:
    return np.asarray(1 / theta ** (np.arange(0, dimensions, 2, dtype=np.float32) / dimensions), np.float32)


class Rope(msgspec.Struct, frozen=True):
    """The fields have config.json's names."""

    rope_theta: float
    rope_type: str
    original_max_position_embeddings: int
    factor: float = 1
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    beta_fast: float = 32
    beta_slow: float = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    def frequencies(self, head_dim: int) -> NDArray[np.float32]:
        """A scaling slows the dimensions that turn few times in the original context, and spares the fast."""
        plain = plain_frequencies(self.rope_theta, head_dim)
        slowed = np.zeros(len(plain))
        if self.rope_type == "llama3":
            turns = plain * self.original_max_position_embeddings / math.tau
            slowed = (self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)
        elif self.rope_type == "yarn":
            first, last = (
                self._pair_that_turns(turns, head_dim) for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, head_dim - 1)
            slowed = (np.arange(len(plain)) - first) / (last - first or 1e-3)
        return np.asarray(plain * (1 - slowed.clip(0, 1) * (1 - 1 / self.factor)), np.float32)

    @property
    def magnitude(self) -> float:
        """YaRN also lengthens queries and keys."""
        if self.rope_type != "yarn":
            return 1
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth

    def _pair_that_turns(self, turns: float, head_dim: int) -> float:
        return (
            head_dim
            / 2
            * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
        )
