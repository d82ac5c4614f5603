"""The failures that users are told about."""

from collections.abc import Iterator
from contextlib import contextmanager


class StartupError(RuntimeError):
    """The model cannot be served. The message is one line that names the cause."""


class RequestError(ValueError):
    """One request cannot be served. The message says what to change."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


@contextmanager
def startup_step(failure: str) -> Iterator[None]:
    """Turns whatever a library raises into one line that begins with `failure`."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{failure}: {' '.join(str(error).split()) or type(error).__name__}") from error
