"""An OpenAI-compatible PaddlePaddle server for reasoning models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdeploy_lite.entrypoints.llm import LLM
    from fastdeploy_lite.sampling_params import GuidedDecodingParams, SamplingParams

__all__ = ["LLM", "GuidedDecodingParams", "SamplingParams"]

_HOMES = {
    "LLM": "entrypoints.llm",
    "GuidedDecodingParams": "sampling_params",
    "SamplingParams": "sampling_params",
}


def __getattr__(name: str) -> Any:
    # On demand, so that the HTTP process never loads Paddle and the engine never loads the tokenizer.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
