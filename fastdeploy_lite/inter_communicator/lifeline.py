"""Ties a child process's life to its parent's."""

import os
import sys
import threading


def exit_with_parent() -> threading.Thread:
    """The parent holds our standard input open, so it closes however the parent ends, even on SIGKILL."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    return watcher
