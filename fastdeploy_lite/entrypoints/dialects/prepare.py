"""From a dialect's request to the job, or the token count, of the chat request that it stands for."""

from collections.abc import Callable
from functools import partial

from fastdeploy_lite.entrypoints.completions.prepare import prompt_of
from fastdeploy_lite.entrypoints.dialects.blocks import BlockFormat
from fastdeploy_lite.entrypoints.dialects.translation import DialectRequest
from fastdeploy_lite.entrypoints.serving.calls import Call, Calls


def translate(calls: Calls, asked: DialectRequest, form: Callable[..., BlockFormat]) -> Call:
    chat = asked.as_chat()
    return chat, [calls.processor.chat(chat, chat.sampling_params())], partial(form, asked=asked)


def count_tokens(calls: Calls, asked: DialectRequest) -> int:
    return len(prompt_of(calls, asked.as_chat()))
