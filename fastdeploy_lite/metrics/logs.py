"""The log format of both server processes."""

import logging


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("fastdeploy_lite")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
