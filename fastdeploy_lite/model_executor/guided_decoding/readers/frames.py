"""Follows EBNF, structural tags and call formats with xgrammar, and the parts in their holes with our own
readers.

xgrammar's vocabulary here is the bytes, so it compiles in moments and no mask is dear. A hole is one more
token, which it is given in place of the part's text.
"""

import sys
import threading
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from operator import or_
from typing import Any
from unittest.mock import MagicMock

import numpy as np
from msgspec import Struct

from fastdeploy_lite.model_executor.guided_decoding.readers.position import (
    ALL_BYTES,
    ByteSet,
    Position,
    joined_as_json,
)

END = 256
# No text matches a hole's token: free text is made to exclude this noncharacter, and no rule takes 0xFF.
HOLE_TEXT = "\U0010ffff"
# Where a part could begin or end in several places, this many readings are followed.
MOST_READINGS = 16

_importing = threading.Lock()


def hole_token(part: int) -> int:
    return END + 1 + part


def load_xgrammar(*, alone: bool = False) -> Any:
    """It imports torch and transformers for helpers that are not used here. Stand-ins save seconds in a
    process that is ours `alone`; in a caller's, only torch has one, and only if it is not installed."""
    with _importing:
        if "xgrammar" not in sys.modules:
            import_module("tvm_ffi")  # this and transformers look for torch, and must not find a stand-in
            for name in () if alone else ("PreTrainedTokenizerFast", "LogitsProcessor"):
                getattr(import_module("transformers"), name)
            unwanted = {"torch", "transformers"} if alone or not find_spec("torch") else set()
            stand_ins = dict.fromkeys(unwanted - sys.modules.keys(), MagicMock())
            sys.modules.update(stand_ins)
            try:
                import_module("xgrammar")
            finally:
                for name in stand_ins:
                    del sys.modules[name]
        return import_module("xgrammar")


def compile_frame(tag: str, holes: int) -> Any:
    xgrammar = load_xgrammar()
    texts = [*(bytes([byte]) for byte in range(END)), b"", *[HOLE_TEXT.encode() + b"\xff"] * holes]
    info = xgrammar.TokenizerInfo(texts, stop_token_ids=[END])
    compiler = xgrammar.GrammarCompiler(
        info, max_threads=1, cache_enabled=False, enable_dynamic_compilation=True
    )
    return compiler.compile_structural_tag(tag)


def frame_start(compiled: Any, holes: int, part_start: Callable[[int], Position]) -> Position:
    parser = _Parser(compiled, holes, part_start)
    return _Frame(parser, parser.spread([(parser.root, None)]))


class _Node(Struct, eq=False):
    """A text that xgrammar has accepted."""

    before: "_Node | None"
    last: bytes | int  # some bytes, or a hole's token
    depth: int
    allowed: int | None = None  # a bit for each token that may come next


Reading = tuple[_Node, Position | None]  # within a part, its position and the node that comes after it


class _Parser:
    """One matcher, which is moved to whichever node is asked about."""

    def __init__(self, compiled: Any, holes: int, part_start: Callable[[int], Position]) -> None:
        self._matcher = load_xgrammar().GrammarMatcher(compiled)
        self._mask = np.empty((1, -(-hole_token(holes) // 32)), np.int32)
        self._tokens = 2 ** hole_token(holes) - 1  # the mask's padding may be set
        self._part_start = part_start
        self.has_holes = holes > 0
        self.root = _Node(None, b"", 0)
        self._path = [self.root]

    def after(self, node: _Node, last: bytes | int) -> _Node | None:
        self._seek(node)
        if not self._accept(last):
            return None
        self._path.append(_Node(node, last, node.depth + 1))
        return self._path[-1]

    def allowed(self, node: _Node) -> int:
        if node.allowed is None:
            self._seek(node)
            self._matcher.fill_next_token_bitmask(self._mask)
            node.allowed = int.from_bytes(self._mask.tobytes(), "little") & self._tokens
        return node.allowed

    def certain(self, node: _Node) -> bytes:
        self._seek(node)
        return str(self._matcher.find_jump_forward_string()).encode()

    def spread(self, readings: list[Reading]) -> list[Reading]:
        """Adds the readings in which a part ends here, or begins."""
        for node, part in readings if self.has_holes else ():
            if len(readings) >= MOST_READINGS:
                break
            if part and part.can_end():
                readings.append((node, None))
            holes = 0 if part else self.allowed(node) >> hole_token(0)
            while holes:
                holes ^= 1 << (index := holes.bit_length() - 1)
                if filled := self.after(node, hole_token(index)):
                    readings.append((filled, self._part_start(index)))
        return readings

    def _accept(self, last: bytes | int) -> bool:
        return bool(
            self._matcher.accept_token(last) if isinstance(last, int) else self._matcher.accept_string(last)
        )

    def _seek(self, node: Any) -> None:
        path, missing = self._path, []
        while node.depth >= len(path) or path[node.depth] is not node:
            missing.append(node)
            node = node.before
        if extra := len(path) - node.depth - 1:
            self._matcher.rollback(extra)
            del path[-extra:]
        for node in reversed(missing):
            self._accept(node.last)
            path.append(node)


class _Frame(Position):
    parser: _Parser
    readings: list[Reading]
    json: bytes | None = None

    def after(self, data: bytes) -> Position | None:
        parser, readings = self.parser, self.readings
        node, part = readings[0]
        if part and len(readings) == 1 and (moved := part.after(data)) and moved.is_enclosed():
            return _Frame(parser, [(node, moved)], moved.as_json())
        steps = []
        for piece in [data[at : at + 1] for at in range(len(data))] if parser.has_holes else [data]:
            within = [(node, moved) for node, part in readings if part and (moved := part.after(piece))]
            outside = [
                (onward, None)
                for node, part in readings
                if not part and (onward := parser.after(node, piece))
            ]
            if not (readings := parser.spread([*within, *outside])):
                return None
            steps.append((piece, within[0][1].as_json() if within else None))
        return _Frame(parser, readings, joined_as_json(steps))

    def as_json(self) -> bytes | None:
        return self.json

    def next_bytes(self) -> ByteSet:
        own = (part.next_bytes() if part else self.parser.allowed(node) for node, part in self.readings)
        return reduce(or_, own) & ALL_BYTES

    def can_end(self) -> bool:
        return any(self.parser.allowed(node) >> END & 1 for node, part in self.readings if not part)

    def preferred(self, refused: int) -> ByteSet:
        return reduce(or_, (part.preferred(refused) if part else ALL_BYTES for _, part in self.readings))

    def wanders(self) -> bool:
        return all(part and part.wanders() for _, part in self.readings)

    def room(self) -> int:
        (_, part), *others = self.readings
        return part.room() if part and not others else super().room()

    def certain(self) -> bytes:
        (node, part), *others = self.readings
        return b"" if others else part.certain() if part else self.parser.certain(node)
