"""Samples a step's picks, and samples again those whose tokens their grammars refuse."""

import time

from fastdeploy_lite.model_executor.ops.device import Buffer, Records
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.sequence import Chunk, Follower, Mask


def first_masks(chunks: list[Chunk]) -> list[Mask]:
    masks: list[Mask] = []
    for chunk in chunks:
        masks += [guide.mask if (guide := chunk.sequence.guide) else None] * chunk.picks
    return masks


def sample_within_grammars(
    sampler: Sampler, picks: Records, logits: Buffer, chunks: list[Chunk]
) -> list[int]:
    """Returns the picks that are put off to a later step, because their grammars are out of time."""
    masks = first_masks(chunks)
    sampler.mask(masks)
    sampler.sample(picks, logits)
    unsettled: list[tuple[Follower, int, int]] = []
    end = 0
    for chunk in chunks:
        first, end = end, end + chunk.picks
        if chunk.sequence.guide and first < end and masks[first] is not None:
            unsettled.append((chunk.sequence.guide, first, end))
    put_off = []
    tokens = sampler.tokens(len(masks)) if unsettled else []
    while unsettled:
        judged, unsettled, narrowed = unsettled, [], {}
        for guide, first, end in judged:
            if not (objection := guide.judge(tokens[first:end])):
                continue
            if objection.mask is None:
                put_off.append(first + objection.pick)
            else:
                narrowed[first + objection.pick] = objection.mask
                unsettled.append((guide, first, end))
        if narrowed:
            started = time.perf_counter()
            sampler.resample(picks, logits, narrowed)
            tokens = sampler.tokens(len(masks))
            share = (time.perf_counter() - started) / len(narrowed)
            for guide, _, _ in unsettled:
                guide.charge(share)
    return put_off
