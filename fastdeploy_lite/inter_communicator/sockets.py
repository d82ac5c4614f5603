"""The ZMQ link between the two processes."""

import os
import secrets
from typing import Any, TypeVar

import zmq

Socket = TypeVar("Socket", bound=zmq.Socket[Any])


def new_address() -> str:
    """In Linux's abstract namespace, so no file is left however the server ends."""
    return f"ipc://@fastdeploy-lite-{secrets.token_hex(16)}"


def open_pair(context: zmq.Context[Socket]) -> Socket:
    socket = context.socket(zmq.PAIR)
    # An abstract address has no file permissions to keep other users out.
    socket.setsockopt(zmq.IPC_FILTER_UID, os.getuid())
    # Neither side may drop or wait; what is queued is bounded by the open requests.
    socket.hwm = 0
    return socket
