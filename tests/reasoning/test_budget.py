import pytest

from fastdeploy_lite.config import Config
from fastdeploy_lite.reasoning.budget import thinking_budget
from fastdeploy_lite.sampling_params import SamplingParams


@pytest.mark.parametrize(
    ("max_tokens", "fields", "flags", "expected"),
    [
        (256, {}, {}, 0),
        (451, {}, {}, 0),
        (452, {}, {}, 64),
        (512, {}, {}, 124),
        (1024, {}, {}, 636),
        (4000, {}, {}, 3200),
        (256, {"response_max_tokens": 100}, {}, 152),
        (256, {}, {"response_max_tokens": 100}, 152),
        (512, {"response_max_tokens": 500}, {}, 124),
        (512, {}, {"reasoning_max_tokens": 20}, 20),
        (256, {}, {"reasoning_min_tokens": 30}, 30),
        (256, {}, {"reasoning_answer_reserve": 100}, 152),
        (40, {}, {"reasoning_answer_reserve": 0}, 32),
    ],
)
def test_thinking_gets_what_the_answer_leaves(max_tokens, fields, flags, expected):
    params = SamplingParams(max_tokens=max_tokens, **fields)
    assert thinking_budget(params, max_tokens, 4, Config(**flags), answer_first=True) == expected
