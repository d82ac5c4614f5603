"""Settles how long a request may think, once, when it arrives."""

from fastdeploy_lite.config import Config
from fastdeploy_lite.request import UNLIMITED, Markers, Phase
from fastdeploy_lite.sampling_params import SamplingParams

EFFORT_PERCENT = {"none": 0, "minimal": 10, "low": 20, "medium": 50, "high": 80, "xhigh": 95}
DEFAULT_PERCENT = 80
# The first is often a line break.
ANSWER_TOKENS = 2


def thinking_switch(params: SamplingParams, enable_thinking: bool | None, config: Config) -> bool | None:
    """What the template is told; None leaves it to the template. `max_tokens` never changes the prompt."""
    if params.reasoning_max_tokens is not None:
        refused = params.reasoning_max_tokens == 0
    elif params.reasoning_effort is not None:
        refused = params.reasoning_effort == "none"
    else:
        refused = config.reasoning_max_tokens == 0 and not enable_thinking
    return False if refused else enable_thinking


def thinking_budget(
    params: SamplingParams, max_tokens: int, phase: Phase, markers: Markers, config: Config
) -> int:
    """`max_tokens` is the request's, capped to what the context has left."""
    if params.reasoning_max_tokens == UNLIMITED:
        return UNLIMITED
    if params.reasoning_max_tokens is not None:
        wanted = params.reasoning_max_tokens
    elif params.reasoning_effort is not None:
        base = config.reasoning_effort_base if params.max_tokens is None else max_tokens
        percent = EFFORT_PERCENT[params.reasoning_effort]
        wanted = max(base * percent // 100, 1) if percent else 0
    else:
        wanted = max(max_tokens * DEFAULT_PERCENT // 100, 1)
        if config.reasoning_max_tokens is not None:
            wanted = min(wanted, config.reasoning_max_tokens)
    room = max_tokens - (phase == Phase.UNDECIDED) - len(markers.closer) - ANSWER_TOKENS
    return max(0, min(wanted, room))
