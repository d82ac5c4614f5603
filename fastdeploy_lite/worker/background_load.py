"""Loads a model on a thread of its own, while the engine serves."""

import atexit
import logging
import threading
from collections.abc import Callable

from fastdeploy_lite.model_executor.loader import Checkpoint

logger = logging.getLogger(__name__)


class _ExitingError(Exception):
    pass


def load_in_background(checkpoint: Checkpoint, load: Callable[[], None]) -> threading.Thread:
    """`load` must be all that still reads `checkpoint`."""

    def give_up(_: int) -> None:
        raise _ExitingError

    def stop() -> None:
        # A thread that is inside a kernel when Python exits would abort the process.
        checkpoint.on_read = give_up
        thread.join()

    def run() -> None:
        try:
            load()
        except _ExitingError:
            return
        except Exception as error:
            logger.warning("Serving without a draft model, which could not be built: %s", error)
        atexit.unregister(stop)

    thread = threading.Thread(target=run, name="draft model", daemon=True)
    checkpoint.on_read, checkpoint.copies = lambda size: None, True
    atexit.register(stop)
    thread.start()
    return thread
