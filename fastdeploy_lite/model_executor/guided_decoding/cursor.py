"""Judges the tokens that are sampled under one grammar.

The model first chooses freely, and its choice stands if the text can still be finished. If not, the mask
loses that token and all that fail as it did, and the model chooses again. No whole mask is ever computed.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from fastdeploy_lite.model_executor.guided_decoding.grammar import Grammar
from fastdeploy_lite.model_executor.guided_decoding.readers.position import Position, joined_as_json
from fastdeploy_lite.model_executor.guided_decoding.token_masks import (
    MOST_REFUSALS,
    Refusal,
    TokenMasks,
    has,
)
from fastdeploy_lite.request import SLOWEST_TOKEN_SECONDS
from fastdeploy_lite.step import Mask

PIECE_BYTES = 8  # between looks at the clock
# One slow token may be the machine's fault, so it takes a few to fail a reply, and quick ones are credited.
MOST_STRIKES, CREDIT = 3, 1 / 16
NO_BYTE = 0  # stands for end-of-text, which is refused where a NUL would be
ENDINGS = (NO_BYTE, *b"\n}/")  # the slash is a closing tag's


class Objection(NamedTuple):
    """To the token sampled at one pick."""

    pick: int
    mask: Mask  # to sample again with. None: the pick must wait for a later step


class _Step(NamedTuple):
    token: int
    position: Position  # after it
    as_json: bytes | None


class Cursor:
    """A pick is a place in this step: 0 after the committed text, and one more after each draft."""

    def __init__(self, grammar: Grammar, masks: TokenMasks, position: Position | None = None) -> None:
        self.grammar = grammar
        self.exits: tuple[int, ...] = ()  # tokens that may leave the grammar here
        self.as_json: bytes | None = None  # of the last token committed; see `Position.as_json`
        self._masks = masks
        self._ends = masks.vocabulary.eos_ids
        self._position = position
        self._drafts: list[int] = []
        self._ahead: list[_Step] = []  # tokens that are allowed but not yet committed
        self._narrowed: Mask = None
        self._narrowed_pick = 0
        self._refusals: tuple[Refusal, ...] = ()
        # A model that has tried to end too soon would otherwise make up keys, and never find a required one.
        self._hurried = False
        self._strikes = self._due = 0.0

    @property
    def is_too_slow(self) -> bool:
        return self._strikes >= MOST_STRIKES

    @property
    def takes_drafts(self) -> bool:
        return self._narrowed is None and not self._strikes and self.grammar.has_time

    @property
    def mask(self) -> bytes:
        return self._masks.everything if self._narrowed is None else self._narrowed

    def certain_token(self) -> int | None:
        return self._masks.longest_at_start(self._at(len(self._drafts)).certain())

    def try_draft(self, token: int) -> bool:
        started = self._begin_work()
        try:
            is_allowed = self._try(len(self._drafts), token)
        except (TimeoutError, RecursionError):
            return False
        finally:
            self._end_work(started)
        if is_allowed:
            self._drafts.append(token)
        return is_allowed

    def judge(self, tokens: list[int]) -> Objection | None:
        """Takes each pick's sample. None counts after one that differs from its draft."""
        for pick, token in enumerate(tokens):
            is_known = pick < len(self._ahead) and self._ahead[pick].token == token
            if not is_known and (objection := self._judge(pick, token)):
                del self._ahead[pick:]
                if objection.mask is None:
                    del self._drafts[pick:]
                return objection
            if pick == self._narrowed_pick:
                self._narrowed, self._refusals = None, ()
            if len(self._ahead) <= pick or self._drafts[pick : pick + 1] != [token]:
                break
        return None

    def advance(self, token: int) -> bool:
        """Commits a token that has been judged. False at a dead end."""
        self._drafts.clear()
        self._narrowed_pick = 0
        if not self._ahead or self._ahead[0].token != token:
            return False
        _, self._position, self.as_json = self._ahead.pop(0)
        return True

    def skip_marker(self) -> None:
        self._ahead.clear()

    def is_finished(self) -> bool:
        """Whether only end-of-text, or another spelling of the same number, could follow."""
        position = self._at(0)
        if not position.can_end():
            return False
        following = position.next_bytes() & position.preferred(ord("0"))
        return not any(position.after(bytes([byte])) for byte in range(256) if following >> byte & 1)

    def _judge(self, pick: int, token: int) -> Objection | None:
        if pick != self._narrowed_pick:
            self._narrowed, self._narrowed_pick, self._refusals = None, pick, ()
        # A token that the mask forbids was forced: it is a marker, and not the grammar's to judge.
        if token in self.exits or not has(self.mask, token):
            return None
        if not self.grammar.has_time:
            return Objection(pick, None)
        started = self._begin_work()
        try:
            if self._try(pick, token):
                return None
            self._narrow(self._at(pick), token)
            return None if self._narrowed is None else Objection(pick, self._narrowed)
        except RecursionError:  # unique items that are long and nearly alike
            self._strikes = MOST_STRIKES + 1
            return None
        except TimeoutError:
            return None if self._strikes + 1 >= MOST_STRIKES else Objection(pick, None)
        finally:
            self._end_work(started)

    def _at(self, pick: int) -> Position:
        self._position = self._position or self.grammar.start()
        return self._ahead[pick - 1].position if pick else self._position

    def _try(self, pick: int, token: int) -> bool:
        position, text = self._at(pick), self._masks.texts[token]
        if not text:
            onward, as_json = position if token in self._ends and position.can_end() else None, None
        elif len(text) <= PIECE_BYTES:
            onward = self._after(position, text)
            as_json = onward.as_json() if onward else None
        else:
            *_, onward = walked = list(self._walk(position, text, PIECE_BYTES))
            pieces = (text[at : at + PIECE_BYTES] for at in range(0, len(text), PIECE_BYTES))
            as_json = joined_as_json(zip(pieces, (each.as_json() for each in walked if each), strict=False))
        if onward:
            self._ahead[pick:] = [_Step(token, onward, as_json)]
        return onward is not None

    def _walk(self, position: Position, text: bytes, size: int) -> Iterator[Position | None]:
        """The position after each piece of the text, up to a None."""
        for start in range(0, len(text), size):
            if time.perf_counter() > self._due:
                raise TimeoutError
            yield (onward := self._after(position, text[start : start + size]))
            if not onward:
                return
            position = onward

    def _after(self, position: Position, text: bytes) -> Position | None:
        onward = position.after(text)
        return None if self._hurried and onward and onward.wanders() and not position.wanders() else onward

    def _narrow(self, position: Position, token: int) -> None:
        text = self._masks.texts[token]
        *passed, last = [position, *filter(None, self._walk(position, text, 1))][: len(text) or 1]
        refused = text[len(passed)] if text else NO_BYTE
        following = last.next_bytes() & ~(bool(text) << refused)
        if not passed and len(self._refusals) < MOST_REFUSALS:
            following &= last.preferred(refused)
        nexts = (*[each.next_bytes() for each in passed], following)
        self._hurried |= refused in ENDINGS
        self._refusals += (Refusal(text[: len(passed)], nexts, position.room(), position.can_end()),)
        self._narrowed = self._masks.left_after(self._refusals, self.exits)
        if self._narrowed is None and len(self._refusals) < MOST_REFUSALS:  # what was preferred has failed
            self._refusals += self._refusals[-1:] * (MOST_REFUSALS - len(self._refusals))
            self._narrowed = self._masks.left_after(self._refusals, self.exits)

    def _begin_work(self) -> float:
        started = time.perf_counter()
        self._due = started + SLOWEST_TOKEN_SECONDS
        return started

    def _end_work(self, started: float) -> None:
        seconds = time.perf_counter() - started
        self.grammar.charge(seconds)
        if seconds > SLOWEST_TOKEN_SECONDS:
            self._strikes += 1
        elif self._strikes:
            self._strikes = max(self._strikes - CREDIT, 0)
