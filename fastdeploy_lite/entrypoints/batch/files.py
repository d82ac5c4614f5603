"""A batch's input and output files. The output is the only record of what has been done."""

import fcntl
import os
import sqlite3
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import msgspec

from fastdeploy_lite.errors import StartupError, startup_step

ID_PREFIX = "batch_req_"
LINE_START = b'{"id":"%b' % ID_PREFIX.encode()


class Row(NamedTuple):
    id: str  # from its text, so that it survives rows being added, removed and reordered
    line: int
    text: bytes
    first_line: int  # of the rows with its custom_id


class _Named(msgspec.Struct):
    custom_id: str


class _Result(msgspec.Struct):
    id: str
    error: dict[str, object] | None


def custom_id_of(text: bytes) -> str | None:
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(text, type=_Named).custom_id
    return None


class BatchFiles(ExitStack):
    """Which rows there are, and which are done, is kept in a temporary database and not in memory."""

    def __init__(self, source: Path, target: Path, model: str) -> None:
        super().__init__()
        self._source, self._target, self._model = source, target.resolve(), os.fsencode(model)
        self._index = self.enter_context(closing(sqlite3.connect("")))
        self._index.executescript(
            "CREATE TABLE rows (line INTEGER PRIMARY KEY, digest, id UNIQUE, custom_id, done DEFAULT 0);"
            "CREATE INDEX by_digest ON rows (digest); CREATE INDEX by_name ON rows (custom_id);"
        )
        self.total = self.done = self.failed = 0
        with ExitStack() as unless_opened:
            unless_opened.callback(self.close)
            with startup_step(f"Cannot read {source}"):
                self._input = self.enter_context(source.open("rb"))
                self._index_rows()
            with startup_step(f"Cannot write {target}"):
                self._open_output()
                self._resume()
            unless_opened.pop_all()

    def remaining(self) -> Iterator[Row]:
        for line, text, digest in self._lines():
            found = self._index.execute(
                "SELECT id, done, (SELECT min(line) FROM rows WHERE custom_id = own.custom_id) "
                "FROM rows AS own WHERE line = ? AND digest = ?",
                (line, digest),
            ).fetchone()
            if not found:
                raise OSError(f"{self._source} changed during the run")
            if not found[1]:
                yield Row(found[0], line, text, found[2] or line)

    def write(self, line: bytes, *, failed: bool) -> None:
        self._output.write(line + b"\n")
        self._output.flush()
        self.done += 1
        self.failed += failed

    def _lines(self) -> Iterator[tuple[int, bytes, str]]:
        self._input.seek(0)
        for number, line in enumerate(self._input, 1):
            if text := line.removeprefix(BOM_UTF8).strip():
                yield number, text, sha256(self._model + text).hexdigest()[:32]

    def _index_rows(self) -> None:
        for line, text, digest in self._lines():
            earlier = self._index.execute("SELECT 1 FROM rows WHERE digest = ?", (digest,)).fetchone()
            row = (line, digest, ID_PREFIX + digest + (f"_{line}" if earlier else ""), custom_id_of(text))
            self._index.execute("INSERT INTO rows (line, digest, id, custom_id) VALUES (?, ?, ?, ?)", row)
            self.total += 1

    def _open_output(self) -> None:
        self._output = self.enter_context(self._target.open("a+b"))
        try:
            fcntl.flock(self._output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StartupError(f"Another run is writing {self._target}.") from None

    def _resume(self) -> None:
        """Keeps the results that succeeded. Rows that failed are tried again."""
        self._output.seek(0)
        verdicts = Counter(map(self._keeps, self._output))
        self.done = verdicts[True]
        if not verdicts[False]:
            return
        cleaned = self._target.with_name(f".{self._target.name}.partial")
        self._output.seek(0)
        with cleaned.open("wb") as file:
            file.writelines(line for line in self._output if self._keeps(line))
            file.flush()
            os.fchmod(file.fileno(), self._target.stat().st_mode)
            os.fsync(file)
        cleaned.replace(self._target)
        self._open_output()

    def _keeps(self, line: bytes) -> bool:
        if not line.strip():
            return False
        with suppress(ValueError):
            if not line.endswith(b"\n") and LINE_START.startswith(line[: len(LINE_START)]):
                return False  # cut short by a kill
            result = msgspec.json.decode(line, type=_Result)
            if result.error and result.id.startswith(ID_PREFIX):
                return False
            if self._index.execute("UPDATE rows SET done = 1 WHERE id = ?", (result.id,)).rowcount:
                return True
        raise StartupError(
            f"{self._target} holds something other than this model's results for the rows of {self._source}. "
            "Name another output file, or remove this one."
        )
