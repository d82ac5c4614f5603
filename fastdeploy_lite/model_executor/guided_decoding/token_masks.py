"""Sets of tokens by their text, as the bit masks that the sampler takes."""

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.guided_decoding.readers.position import ByteSet
from fastdeploy_lite.request import Vocabulary
from fastdeploy_lite.step import Mask

Bits = NDArray[np.uint32]

CACHED_MASKS = 1024
# After this many refusals at one place, the model chooses afresh among single characters.
MOST_REFUSALS = 48
LONGEST_TOKEN = 256


class Refusal(NamedTuple):
    """What a refused token shows about the others."""

    passed: bytes  # its text, up to the byte that failed
    nexts: tuple[ByteSet, ...]  # what may come before each of those bytes, and after the last
    room: int
    can_end: bool


class TokenMasks:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        # A token with no text is never allowed, so no grammar can write a thinking marker.
        self.texts = texts = list(vocabulary.token_bytes)
        markers = vocabulary.markers
        for token in (
            *vocabulary.eos_ids,
            *((markers.think_start_id, markers.think_end_id) if markers else ()),
        ):
            if token is not None:
                texts[token] = b""
        for text, token in vocabulary.call_ids.items():
            texts[token] = text.encode()
        self._bytes = np.frombuffer(b"".join(texts), np.uint8)
        self._lengths = np.fromiter(map(len, texts), np.int32, len(texts))
        self._starts = self._lengths.cumsum() - self._lengths
        self._characters = self._count(self._bytes >> 6 != 2)
        self._leaves_plain_text = self._count(np.isin(self._bytes, list(b'"\\'))) > 0
        ends = np.isin(np.arange(len(texts)), vocabulary.eos_ids)
        self.everything = self._packed((self._lengths > 0) | ends).tobytes()
        self._but_ends = self._packed(~ends)
        self._single_characters = self._packed((self._lengths == 1) | (self._characters == 1) | ends)
        self.left_after = lru_cache(CACHED_MASKS)(self._left_after)
        self._going_on = lru_cache(CACHED_MASKS)(self._find_going_on)
        self._fitting = lru_cache(self._find_fitting)
        self._beginning_with = lru_cache(CACHED_MASKS)(self._find_beginning_with)

    def longest_at_start(self, text: bytes) -> int | None:
        starts = (text[:end] for end in range(min(len(text), 32), 0, -1))
        return next((self._ids[start] for start in starts if start in self._ids), None)

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return dict(zip(self.texts, range(len(self.texts)), strict=True))

    def _left_after(self, refusals: tuple[Refusal, ...], exits: tuple[int, ...]) -> Mask:
        """None: no token is left. `exits` always are."""
        if len(refusals) == MOST_REFUSALS:
            mask = self._single_characters.copy()
        else:
            passed, nexts, room, can_end = refusals[-1]
            before = self.left_after(refusals[:-1], exits) if refusals[1:] else None
            mask = np.frombuffer(before or self.everything, np.uint32).copy()
            for depth, following in enumerate(nexts):
                mask &= self._going_on(passed[:depth], following)
            if room < LONGEST_TOKEN:
                mask &= self._fitting(room)
            if not can_end:
                mask &= self._but_ends
        for token in exits:
            mask[token >> 5] |= 1 << (token & 31)
        return mask.tobytes() if mask.any() else None

    def _find_going_on(self, start: bytes, following: ByteSet) -> Bits:
        """All but the tokens that go on from `start` with some other byte."""
        tokens = self._beginning_with(start)
        wanted = np.unpackbits(np.frombuffer(following.to_bytes(32, "little"), np.uint8), bitorder="little")
        kept = np.ones(len(self.texts), np.uint8)
        kept[tokens] = wanted[self._bytes[self._starts[tokens] + len(start)]]
        return self._packed(kept)

    def _find_fitting(self, room: int) -> Bits:
        """All but the tokens that would add more characters than that to a JSON string."""
        return self._packed((self._characters <= room) | self._leaves_plain_text)

    def _find_beginning_with(self, start: bytes) -> NDArray[np.intp]:
        """And going on after it."""
        if not start:
            return np.flatnonzero(self._lengths)
        tokens = self._beginning_with(start[:-1])
        matches = self._bytes[self._starts[tokens] + len(start) - 1] == start[-1]
        longer: NDArray[np.intp] = tokens[matches & (self._lengths[tokens] > len(start))]
        return longer

    def _count(self, flags: NDArray[np.bool_]) -> NDArray[np.int64]:
        totals = np.concatenate([[0], flags.cumsum()])
        counts: NDArray[np.int64] = totals[self._starts + self._lengths] - totals[self._starts]
        return counts

    def _packed(self, kept: NDArray[np.bool_ | np.uint8]) -> Bits:
        packed = np.zeros(-(-len(kept) // 32) * 4, np.uint8)
        packed[: -(-len(kept) // 8)] = np.packbits(kept, bitorder="little")
        return packed.view(np.uint32)


def has(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)
