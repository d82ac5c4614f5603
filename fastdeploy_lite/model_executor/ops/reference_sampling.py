"""What the `sample` op means, by sorting and in fp64."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.sampling_noise import waiting_times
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


def keyed_sample(probabilities: NDArray[np.float64], seed: int, choice: int, position: int) -> int:
    """The winner of the race."""
    return int(
        np.argmax(probabilities / waiting_times(np.arange(len(probabilities)), seed, choice, position))
    )
