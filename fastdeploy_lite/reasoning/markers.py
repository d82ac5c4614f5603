"""Finds a model's thinking markers, and where a prompt leaves the model among them."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.request import Markers, Phase

logger = logging.getLogger(__name__)

OPENER = "<think>"
CLOSER = "</think>"


class Start(NamedTuple):
    phase: Phase
    follows_marker: bool = False  # so the reply's leading whitespace means nothing


def probe_markers(token_id: Callable[[str], int | None], parser: str | None) -> Markers | None:
    think_end_id = token_id(CLOSER)
    if think_end_id is None:
        if parser:
            raise StartupError(f"--reasoning-parser {parser} needs {CLOSER}, which the vocabulary lacks.")
        logger.info(
            "The vocabulary has no %s: this model cannot reason, and is served as a plain one", CLOSER
        )
        return None
    logger.info("Found %s in the vocabulary: think_end_id=%d", CLOSER, think_end_id)
    return Markers(token_id(OPENER), think_end_id, (think_end_id,))


def start_after(tail: str, *, unmarked: Phase, closed: Phase) -> Start:
    """`tail` is the last turn. `unmarked` holds if it has no marker, `closed` if text follows a closer."""
    opened_at, closed_at = tail.rfind(OPENER), tail.rfind(CLOSER)
    follows_marker = tail.rstrip().endswith((OPENER, CLOSER))
    if opened_at > closed_at:
        return Start(Phase.THINKING, follows_marker)
    if follows_marker:
        return Start(Phase.ANSWERING, follows_marker)
    return Start(closed if closed_at >= 0 else unmarked)
