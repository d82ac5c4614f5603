"""One prompt's work: what the engine is asked, and what is needed to turn its tokens into text."""

from dataclasses import dataclass

from fastdeploy_lite.reply_formats import USUAL, Calls
from fastdeploy_lite.request import Request
from fastdeploy_lite.sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Job:
    requests: list[Request]  # one for each choice
    params: SamplingParams
    stop: list[str]
    follows_marker: bool
    answer_end_id: int | None
    verbatim: bool  # the answer's leading whitespace is part of what was asked for
    calls: Calls = USUAL.calls

    @property
    def prompt(self) -> list[int]:
        return self.requests[0].prompt
