"""The noise that the `sample` op gives each token, on the host."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def waiting_times(tokens: ArrayLike, seed: int, choice: int, position: int) -> NDArray[np.float64]:
    """The noise in custom_ops/common/sampling_rules.h."""
    key = _mix(_mix(seed) ^ (choice << 32 | position))
    bits = np.array(tokens, np.uint32)
    for half in (key % 2**32, key >> 32):
        bits ^= np.uint32(half)
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    times: NDArray[np.float64] = -np.log1p(-((bits >> 1) + 0.5) / 2**31)
    return times
