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


class TooLongError(RequestError):
    """To know that they should shorten a conversation, clients look for OpenAI's first sentence or for
    "prompt is too long".
    """

    def __init__(self, size: str, max_model_len: int, note: str = "") -> None:
        self.size = size
        self.max_model_len = max_model_len
        self.advice = f"Shorten it, or restart with a larger --max-model-len. {note}".rstrip()
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens. However, the prompt has "
            f"{size} tokens, and the reply must fit too, so the prompt is too long. {self.advice}",
            "prompt",
            code="context_length_exceeded",
        )


@contextmanager
def startup_step(failure: str) -> Iterator[None]:
    """Turns whatever a library raises into one line that begins with `failure`."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"{failure}: {' '.join(str(error).split()) or type(error).__name__}") from error
