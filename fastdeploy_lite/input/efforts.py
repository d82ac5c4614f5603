"""Gives `reasoning_effort` to a template that reads it. Each knows its own few, and raises on the others."""

from collections.abc import Callable

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.input.messages import Json
from fastdeploy_lite.reasoning.budget import EFFORT_PERCENT

EFFORT = "reasoning_effort"


class Efforts:
    def __init__(self, render: Callable[..., str]) -> None:
        self._taken = [name for name in reversed(EFFORT_PERCENT) if _renders(render, name)]

    def variables(self, given: object, effort: str | None) -> Json:
        """`given` is what chat_template_kwargs has, which may be a word of the template's own."""
        wanted = effort if given is None and effort != "none" else given
        if not (isinstance(wanted, str) and wanted in EFFORT_PERCENT and self._taken):
            return {}
        return {EFFORT: min(self._taken, key=lambda name: (_distance(name, wanted), name != wanted))}


def _distance(name: str, wanted: str) -> int:
    """An effort never becomes none, if the template takes any other."""
    return 100 if name == "none" != wanted else abs(EFFORT_PERCENT[name] - EFFORT_PERCENT[wanted])


def _renders(render: Callable[..., str], effort: str) -> bool:
    try:
        render(
            [{"role": "user", "content": "?"}],
            add_generation_prompt=True,
            enable_thinking=True,
            **{EFFORT: effort},
        )
    except RequestError:
        return False
    return True
