"""Settles how long a request may think, once, when it arrives."""

from fastdeploy_lite.config import Config
from fastdeploy_lite.request import UNLIMITED
from fastdeploy_lite.sampling_params import SamplingParams

EFFORT_PERCENT = {"none": 0, "minimal": 10, "low": 20, "medium": 50, "high": 80, "xhigh": 95, "max": 95}
DEFAULT_PERCENT = 80
# The first is often a line break.
ANSWER_TOKENS = 2
# Thinking that is cut off this soon does no better than none. docs/quality.md has the measurement.
FEWEST_USEFUL_TOKENS = 64


def thinking_switch(params: SamplingParams, enable_thinking: bool | None, config: Config) -> bool | None:
    """What the template is told; None leaves it to the template. `max_tokens` has no say in it."""
    if params.reasoning_max_tokens is not None:
        refused = params.reasoning_max_tokens == 0
    elif params.reasoning_effort is not None:
        refused = params.reasoning_effort == "none"
    else:
        refused = config.reasoning_max_tokens == 0 and not enable_thinking
    return False if refused else enable_thinking


def speaks_of_thinking(params: SamplingParams) -> bool:
    return any(value is not None for name, value in params if name.startswith("reasoning_"))


def thinking_budget(
    params: SamplingParams, max_tokens: int, markers: int, config: Config, *, answer_first: bool
) -> int:
    """`max_tokens` is the request's, capped to what the context has left. `markers` are yet to be written."""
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
        if answer_first and config.reasoning_answer_reserve:
            wanted = min(wanted, _left_by_the_answer(params, max_tokens - markers, config))
        if config.reasoning_max_tokens is not None:
            wanted = min(wanted, config.reasoning_max_tokens)
    return max(0, min(wanted, max_tokens - markers - ANSWER_TOKENS))


def _left_by_the_answer(params: SamplingParams, tokens: int, config: Config) -> int:
    longest = params.response_max_tokens or config.response_max_tokens or tokens
    left = tokens - min(config.reasoning_answer_reserve, longest)
    return max(left if left >= FEWEST_USEFUL_TOKENS else 0, config.reasoning_min_tokens)
