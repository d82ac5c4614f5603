"""What the `sample` op means, by sorting and in fp64."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastdeploy_lite.request import Sampling


def sampling_probabilities(
    raw_logits: NDArray[np.float32], sampling: Sampling, prompt: Sequence[int], output: Sequence[int]
) -> NDArray[np.float64]:
    """When nothing is forced or banned."""
    size, logits = len(raw_logits), raw_logits.astype(np.float64)
    logits[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    seen = list({*prompt, *output})
    logits[seen] *= np.where(logits[seen] > 0, 1 / sampling.repetition_penalty, sampling.repetition_penalty)
    counts = np.bincount(np.array(output, int), minlength=size)
    logits -= sampling.presence_penalty * (counts > 0) + sampling.frequency_penalty * counts

    order = np.argsort(-logits, kind="stable")[: (sampling.top_k or size) if sampling.temperature else 1]
    weights = np.exp((logits[order] - logits.max()) / (sampling.temperature or 1))
    kept = (weights.cumsum() - weights < sampling.top_p * weights.sum()) & (weights >= sampling.min_p)
    probabilities = np.zeros(size)
    probabilities[order[kept]] = weights[kept] / weights[kept].sum()
    return probabilities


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


def keyed_sample(probabilities: NDArray[np.float64], seed: int, choice: int, position: int) -> int:
    """The winner of the race."""
    return int(
        np.argmax(probabilities / waiting_times(np.arange(len(probabilities)), seed, choice, position))
    )
