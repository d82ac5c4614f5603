"""Finds a model's thinking markers, and where a prompt leaves the model among them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.reply_formats import ReplyFormat
from fastdeploy_lite.request import Markers, Phase

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    phase: Phase
    follows_marker: bool = False  # so the reply's leading whitespace means nothing


def probe_markers(
    token_id: Callable[[str], int | None],
    line_breaks: Callable[[str], tuple[int, ...]],
    form: ReplyFormat,
    parser: str | None,
    empty_block: str,
) -> Markers | None:
    """`empty_block` is what the template writes with thinking off, and shows the closer's line breaks."""
    thinking = form.thinking
    if parser and (missing := [text for text in (thinking.closer, *form.answer) if token_id(text) is None]):
        raise StartupError(f"--reasoning-parser {parser} needs {missing[0]}, which the vocabulary lacks.")
    think_end_id = token_id(thinking.closer)
    if think_end_id is None:
        logger.info(
            "The vocabulary has no %s: this model cannot reason, and is served as a plain one",
            thinking.closer,
        )
        return None
    logger.info("Found %s in the vocabulary: think_end_id=%d", thinking.closer, think_end_id)
    block = (empty_block or thinking.empty_block).removeprefix(thinking.opener)
    inside, _, after = block.partition(thinking.closer)
    closer = (*line_breaks(inside[-1:]), think_end_id, *line_breaks(after))
    answer_start, answer_end = map(token_id, form.answer) if form.answer else (None, None)
    answer_opener = () if answer_start is None else (answer_start, *line_breaks("\n"))
    return Markers(token_id(thinking.opener), think_end_id, closer, answer_opener, answer_end)


def start_after(tail: str, form: ReplyFormat, *, unmarked: Phase, closed: Phase) -> Start:
    """`tail` is the last turn. `unmarked` holds if it has no marker, `closed` if text follows a closer."""
    opener, closer = form.thinking.opener, form.thinking.closer
    opened_at, closed_at = tail.rfind(opener), tail.rfind(closer)
    follows_marker = tail.rstrip().endswith((opener, closer, *form.answer[:1]))
    follows_marker &= max(opened_at, closed_at) >= 0
    if opened_at > closed_at:
        return Start(Phase.THINKING, follows_marker)
    if follows_marker:
        return Start(Phase.ANSWERING, follows_marker)
    return Start(closed if closed_at >= 0 else unmarked)
