"""Compiles constraints in helper processes, which can be killed, and keeps the results."""

import os
import signal
import socket
import subprocess
import threading
import time
from collections import OrderedDict
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

import msgspec
import psutil

from fastdeploy_lite.child_process import module_command
from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.tables import Tables
from fastdeploy_lite.request import Constraint

# Two, so that one slow grammar does not hold up the next.
HELPERS = 2
CACHE_BYTES = 256 * 2**20
POLL_SECONDS = 0.02
FROZEN_SECONDS = 2  # without any processor time
CRASHES = (-signal.SIGSEGV, -signal.SIGABRT)  # how xgrammar runs out of stack or memory


class _HelperLostError(Exception):
    """Through no fault of the constraint."""


class _Helper:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = psutil.Popen(
                [*module_command(f"{__package__}.helper"), str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # xgrammar quotes the client's text there
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            )
        self._link = Connection(ours.detach())
        self.is_usable = True

    def translate(self, constraint: Constraint, seconds: float, abandoned: threading.Event) -> Tables | str:
        """The tables, or why there are none."""
        self.is_usable = False
        try:
            self._link.send_bytes(b"")
            self._receive(float("inf"), abandoned)  # it has started, and is not frozen
            self._link.send_bytes(msgspec.msgpack.encode(constraint))
            reply = self._receive(seconds, abandoned)
        except TimeoutError:
            return f"it took over {seconds:g} s to compile; simplify it"
        except (EOFError, OSError, psutil.Error) as error:
            if self.kill() in CRASHES:
                return "it is too large to compile; simplify it"
            raise _HelperLostError from error
        self.is_usable = True
        result: Tables | str = msgspec.msgpack.decode(reply, type=Tables | str)
        return result

    def kill(self) -> int:
        if self._process.poll() is None:
            self._process.kill()
        self._process.communicate()
        return int(self._process.returncode)

    def _receive(self, seconds: float, abandoned: threading.Event) -> bytes:
        used, worked_at = None, time.monotonic()
        deadline = worked_at + seconds
        while not self._link.poll(POLL_SECONDS):
            if abandoned.is_set():
                raise CancelledError
            if used != (used := self._process.cpu_times()[:2]):
                worked_at = time.monotonic()
                if worked_at > deadline:
                    raise TimeoutError
            elif time.monotonic() > worked_at + FROZEN_SECONDS:
                raise _HelperLostError
        return self._link.recv_bytes()


class Compilation:
    def __init__(self, future: Future[Grammar], abandoned: threading.Event) -> None:
        """The future raises RequestError if the constraint is refused."""
        self.future, self._abandoned = future, abandoned

    def abandon(self) -> None:
        """Harmless if it is done."""
        if not self.future.done():
            self._abandoned.set()
            self.future.cancel()

    @property
    def is_useless(self) -> bool:
        return self._abandoned.is_set() or (self.future.done() and self.future.exception() is not None)


class GrammarCompiler:
    """Nothing is started before the first grammar."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(HELPERS, "grammar")
        self._idle: list[_Helper] = []
        self._lock = threading.Lock()
        self._compilations: OrderedDict[Constraint, Compilation] = OrderedDict()

    def compile(self, constraint: Constraint) -> Compilation:
        known = self._compilations.pop(constraint, None)
        if known is None or known.is_useless:
            abandoned = threading.Event()
            known = Compilation(self._threads.submit(self._compile, constraint, abandoned), abandoned)
            self._evict()
        self._compilations[constraint] = known
        return known

    def abandon_all(self) -> None:
        for compilation in self._compilations.values():
            compilation.abandon()

    def _evict(self) -> None:
        size = 0
        for constraint, compilation in reversed(list(self._compilations.items())):
            if not compilation.future.done():
                continue
            if useful := not compilation.is_useless:
                size += compilation.future.result().bytes + len(constraint.source) + 2**18
            if not useful or size > CACHE_BYTES:
                del self._compilations[constraint]

    def _compile(self, constraint: Constraint, abandoned: threading.Event) -> Grammar:
        with self._lock:
            kept = self._idle.pop() if self._idle else None
        for helper in (kept, None):
            try:
                result = self._translate(helper or _Helper(), constraint, abandoned)
            except (_HelperLostError, OSError):
                continue
            if isinstance(result, str):
                raise RequestError(f"{constraint.param} is refused: {result.rstrip('.')}.", constraint.param)
            return Grammar(result)
        raise RequestError(
            "The process that compiles grammars was killed or froze, twice. Try again.", status=500
        )

    def _translate(self, helper: _Helper, constraint: Constraint, abandoned: threading.Event) -> Tables | str:
        try:
            return helper.translate(constraint, self._seconds, abandoned)
        finally:
            if helper.is_usable:
                with self._lock:
                    self._idle.append(helper)
            else:
                helper.kill()
