"""Keeps a step with prompts in it short: a newcomer waits for one, and a stream gets one token from each."""

import math

LEAST_ROWS = 32  # fewer would spend more on reading weights than on arithmetic
# How long a step may take, in seconds or in multiples of the quickest step, whichever is longer.
ALONE, SHARED = (0.35, 40), (0.12, 8)


class Pace:
    def __init__(self) -> None:
        self._quickest = math.inf
        self._row_seconds = 0.0  # in the last large step; it grows with the context

    def record(self, rows: int, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        if rows >= LEAST_ROWS:
            self._row_seconds = seconds / rows

    def prompt_rows(self, decoding: int, *, shared: bool) -> float:
        """How many to add to that many decoding rows. `shared`: more than one call is here."""
        seconds, steps = SHARED if shared else ALONE
        rows = max(seconds, steps * self._quickest) / self._row_seconds if self._row_seconds else math.inf
        return max(rows - decoding, LEAST_ROWS)
