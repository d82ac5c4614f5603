"""Renders in a process of its own, so that no text can hold the server's interpreter or crash it."""

import asyncio
import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE, Popen

from fastdeploy_lite.child_process import module_command
from fastdeploy_lite.errors import RequestError

PROCESSOR_SECONDS = 1


class Renderer:
    """The process starts with the first text, and ends when the server's end of its pipe closes."""

    def __init__(self) -> None:
        self._process: Popen[str] | None = None
        self._thread = ThreadPoolExecutor(1)

    async def render(self, text: str) -> str:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._exchange, text)

    def _exchange(self, text: str) -> str:
        # In its own session, it does not get the terminal's Ctrl-C.
        process = self._process = self._process or Popen(
            module_command(__name__), stdin=PIPE, stdout=PIPE, text=True, start_new_session=True
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError, json.JSONDecodeError):
            print(json.dumps(text), file=process.stdin, flush=True)
            return str(json.loads(process.stdout.readline()))
        self._process = None
        process.kill()
        process.communicate()
        raise RequestError("The text is too intricate to render. Show it as it is.", "text", status=422)


def main() -> None:
    from fastdeploy_lite.entrypoints.playground.markup import to_html  # which the server need not load

    for line in sys.stdin:
        # Nothing handles this timer's signal, so it ends the process, even within native code.
        signal.setitimer(signal.ITIMER_PROF, PROCESSOR_SECONDS)
        print(json.dumps(to_html(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
