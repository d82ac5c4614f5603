"""Scores a prompt's own tokens, a few positions at a time."""

import numpy as np

from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Device, Records
from fastdeploy_lite.model_executor.ops.interface import Activation
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.request import Request, Scores
from fastdeploy_lite.step import Span


class PromptScorer:
    def __init__(self, device: Device, decoder: Decoder, sampler: Sampler, max_picks: int) -> None:
        self._decoder = decoder
        self._sampler = sampler
        self._picks, self._max_picks = Records(device, layout.PICK, max_picks), max_picks

    def score(self, request: Request, span: Span, hidden: Activation, first_row: int) -> list[Scores]:
        scores: list[Scores] = []
        for first in range(*span.scored, self._max_picks):
            positions = range(first, span.scored[1])[: self._max_picks]
            picks = [(first_row + position - span.start, span.slot, position + 1) for position in positions]
            logits = self._decoder.logits(self._picks.write(np.array(picks, layout.PICK)), hidden)
            self._sampler.propose([request.prompt[position + 1] for position in positions])
            scores += filter(None, self._sampler.score(logits, [request.prompt_logprobs] * len(positions)))
        return scores
