"""Reads a custom tool's text out of the JSON arguments that the model writes it in."""

import json
import re

HEAD = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
# As much of a string as has arrived whole: no half of an escape, or of a surrogate pair.
WHOLE = re.compile(r'(?:[^"\\]+|\\[^u]|\\u(?:[dD][89abAB]..\\u|(?![dD][89abAB]))....)*')


class CustomInputReader:
    """A grammar wrote the arguments, so they are an object with one string."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_string = False

    def feed(self, text: str) -> str:
        self._unread += text
        if not self._in_string:
            if not (head := HEAD.match(self._unread)):
                return ""
            self._unread, self._in_string = self._unread[head.end() :], True
        whole = WHOLE.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return str(json.loads(f'"{whole[0]}"'))
