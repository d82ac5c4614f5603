"""From a dialect's body to the job, or the token count, of the chat request that it stands for."""

from collections.abc import Callable
from functools import partial

from fastdeploy_lite.entrypoints.completions.prepare import parse, prompt_of
from fastdeploy_lite.entrypoints.dialects.blocks import BlockFormat
from fastdeploy_lite.entrypoints.dialects.translation import DialectRequest
from fastdeploy_lite.entrypoints.serving.calls import Call, Calls


def translate(
    kind: type[DialectRequest], form: Callable[..., BlockFormat], calls: Calls, body: bytes
) -> Call:
    asked = parse(calls, kind, body)
    chat = asked.as_chat()
    return chat, [calls.processor.chat(chat, chat.sampling_params())], partial(form, asked=asked)


def count_tokens(kind: type[DialectRequest], calls: Calls, body: bytes) -> int:
    return len(prompt_of(calls, parse(calls, kind, body).as_chat()))
