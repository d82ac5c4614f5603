"""A request as the scheduler keeps it, and the part of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from fastdeploy_lite.request import Request, ThinkingEnd
from fastdeploy_lite.step import Interruption, Mask, Span


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: list[int]  # all that are known: the prompt, then the output
    computed: int = 0  # how many of them have keys and values in `blocks`
    turn: int = 0  # when it came to the front of its call
    slot: int = -1
    slot_filled: bool = False
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    block_hashes: list[bytes] = field(default_factory=list)
    load: int | None = None  # the snapshot of recurrent state that its first step starts from
    saves: dict[int, int] = field(default_factory=dict)  # snapshots yet to be named, by their position
    cached_tokens: int | None = None  # prefix hits at the first admission
    drafts: list[int] = field(default_factory=list)  # guesses at the next tokens, for one step
    answer_now: bool = False
    interruption: Interruption | None = None

    @property
    def call(self) -> tuple[int, int]:
        """Its priority, and the API call that it is part of."""
        request = self.request
        return request.priority, request.id if request.call is None else request.call

    @property
    def end(self) -> int:
        """After its drafts."""
        return len(self.tokens) + len(self.drafts)

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    def drafted_from(self, start: int) -> list[int]:
        """The tokens and then the drafts, from this position on."""
        return self.tokens[start:] + self.drafts[max(start - len(self.tokens), 0) :]

    def interrupt_if_due(self, now: float) -> bool:
        """Whether that has just happened. Only between steps, when every sampled token is known."""
        seconds = self.request.thinking_rules.max_seconds
        late = seconds is not None and now >= self.request.arrived + seconds
        if self.interruption or not (late or self.answer_now):
            return False
        reason = ThinkingEnd.CLIENT if self.answer_now else ThinkingEnd.DEADLINE
        self.interruption = Interruption(reason, len(self.tokens))
        return True


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int  # past the known tokens if there are drafts
    admitted: bool  # its first step since, so its slot is yet to be filled

    @property
    def picks(self) -> int:
        return max(self.end + 1 - max(len(self.sequence.tokens), self.start + 1), 0)

    @property
    def decodes(self) -> bool:
        """Whether its one row is the token that the last step sampled."""
        sequence = self.sequence
        return not self.admitted and self.start + 1 == len(sequence.tokens) > len(sequence.request.prompt)

    def span(self, mask: Mask = None, scored: tuple[int, int] = (0, 0)) -> Span:
        sequence, start, end, _ = self
        tokens = sequence.drafted_from(start) if sequence.drafts else sequence.tokens[start:end]
        settled = min(end, len(sequence.tokens)) - 1  # the last token's pick may be put off
        return Span(
            *(sequence.slot, start, tokens, self.picks, sequence.blocks.tobytes(), mask, scored),
            *(settled, sequence.load, sequence.saves.copy() if sequence.saves else None),
        )
