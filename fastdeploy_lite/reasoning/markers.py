"""Finds a model's thinking markers, and where a prompt leaves the model among them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.request import Markers, Phase

logger = logging.getLogger(__name__)

OPENER = "<think>"
CLOSER = "</think>"
ANSWER_START, ANSWER_END = "<response>", "</response>"
# As Qwen3, DeepSeek-R1 and ERNIE write it. It stands in for a template that shows none.
USUAL_EMPTY_BLOCK = f"{OPENER}\n\n{CLOSER}\n\n"


class Start(NamedTuple):
    phase: Phase
    follows_marker: bool = False  # so the reply's leading whitespace means nothing


def probe_markers(
    token_id: Callable[[str], int | None],
    line_breaks: Callable[[str], tuple[int, ...]],
    parser: str | None,
    template: str,
    empty_block: str,
) -> Markers | None:
    """`empty_block` is what the template writes with thinking off, and shows the closer's line breaks."""
    think_end_id = token_id(CLOSER)
    if think_end_id is None:
        if parser:
            raise StartupError(f"--reasoning-parser {parser} needs {CLOSER}, which the vocabulary lacks.")
        logger.info(
            "The vocabulary has no %s: this model cannot reason, and is served as a plain one", CLOSER
        )
        return None
    logger.info("Found %s in the vocabulary: think_end_id=%d", CLOSER, think_end_id)
    opener, answer_start, answer_end = map(token_id, (OPENER, ANSWER_START, ANSWER_END))
    inside, _, after = (empty_block or USUAL_EMPTY_BLOCK).removeprefix(OPENER).partition(CLOSER)
    closer = (*line_breaks(inside[-1:]), think_end_id, *line_breaks(after))
    is_open = parser in (None, "ernie45")  # vLLM's one name for both of ERNIE's formats
    if parser in ("ernie-x1", "ernie_x1") or (
        is_open and ANSWER_START in template and answer_start is not None
    ):
        if answer_start is None or answer_end is None:
            raise StartupError(f"The ernie-x1 format needs {ANSWER_START} and {ANSWER_END} as tokens.")
        return Markers(opener, think_end_id, closer, (answer_start, *line_breaks("\n")), answer_end)
    return Markers(opener, think_end_id, closer)


def start_after(tail: str, *, unmarked: Phase, closed: Phase) -> Start:
    """`tail` is the last turn. `unmarked` holds if it has no marker, `closed` if text follows a closer."""
    opened_at, closed_at = tail.rfind(OPENER), tail.rfind(CLOSER)
    follows_marker = tail.rstrip().endswith((OPENER, CLOSER, ANSWER_START))
    follows_marker &= max(opened_at, closed_at) >= 0
    if opened_at > closed_at:
        return Start(Phase.THINKING, follows_marker)
    if follows_marker:
        return Start(Phase.ANSWERING, follows_marker)
    return Start(closed if closed_at >= 0 else unmarked)
