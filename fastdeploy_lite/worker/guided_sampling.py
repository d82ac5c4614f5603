"""Samples a step's picks, and samples again those whose tokens their grammars refuse."""

import time

from fastdeploy_lite.model_executor.ops.device import Buffer, Records
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.sequence import Follower, Mask, Sequence


def first_masks(sequences: list[Sequence]) -> list[Mask]:
    return [sequence.guide.mask if sequence.guide else None for sequence in sequences]


def sample_within_grammars(
    sampler: Sampler, picks: Records, logits: Buffer, sequences: list[Sequence]
) -> list[int]:
    """Takes each pick's sequence. Returns the picks that must wait, since their grammars are out of time."""
    masks = first_masks(sequences)
    sampler.mask(masks)
    sampler.sample(picks, logits)
    unsettled: dict[Follower, slice] = {}
    for pick, sequence in enumerate(sequences):
        if sequence.guide and masks[pick] is not None:
            unsettled.setdefault(sequence.guide, slice(pick, pick + 1 + len(sequence.drafts)))
    put_off = []
    while unsettled:
        judged, unsettled, narrowed = unsettled, {}, {}
        tokens = sampler.tokens(len(masks))
        for guide, own in judged.items():
            if not (objection := guide.judge(tokens[own])):
                continue
            if objection.mask is None:
                put_off.append(own.start + objection.pick)
            else:
                narrowed[own.start + objection.pick], unsettled[guide] = objection.mask, own
        if narrowed:
            started = time.perf_counter()
            sampler.resample(picks, logits, narrowed)
            share = (time.perf_counter() - started) / len(narrowed)
            for guide in unsettled:
                guide.charge(share)
    return put_off
