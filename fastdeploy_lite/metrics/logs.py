"""The log of both server processes. Writing it never holds a process up."""

import logging
import os
import queue
import threading
import time
from contextlib import suppress

STDERR = 2
MOST_UNWRITTEN_LINES = 10_000
FLUSH_SECONDS = 1


class _Writer(logging.Handler):
    """Standard error may be a pipe that nobody reads, so a thread does the waiting."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        self._lines: queue.Queue[str] = queue.Queue(MOST_UNWRITTEN_LINES)
        self._dropped = 0
        threading.Thread(target=self._write, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        gap = f"({self._dropped:,} lines were dropped, because the log was not read)\n" * bool(self._dropped)
        try:
            self._lines.put_nowait(f"{gap}{self.format(record)}\n")
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.001)

    def _write(self) -> None:
        while True:
            data = self._lines.get().encode(errors="backslashreplace")
            # Not through sys.stderr, whose lock Python must take to exit.
            with suppress(OSError):
                while data:
                    data = data[os.write(STDERR, data) :]
            self._lines.task_done()


def log_to_stderr(level: str) -> None:
    """Libraries are heard only when they warn."""
    logging.basicConfig(handlers=[_Writer()], level=max(logging.WARNING, getattr(logging, level.upper())))
    logging.getLogger("fastdeploy_lite").setLevel(level.upper())


def flush_log() -> None:
    """Before something is printed that should come after it."""
    for handler in logging.root.handlers:
        handler.flush()
