"""A request inside the engine, and the part of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.request import Request, Scores, ThinkingEnd, TokenOutput

Mask = NDArray[np.uint32] | None  # a bit for each token that may come next, or None if any may


class Objection(NamedTuple):
    """To the token sampled at one of a sequence's picks."""

    pick: int
    mask: Mask  # to sample again with. None: the pick must wait for a later step


class Follower(Protocol):
    """A request's `Guide`, as the layers below it see it."""

    @property
    def is_ready(self) -> bool: ...

    @property
    def takes_drafts(self) -> bool: ...

    @property
    def mask(self) -> Mask: ...

    def fixed_token(self) -> int | None: ...

    def try_draft(self, token: int) -> bool: ...

    def judge(self, tokens: list[int]) -> Objection | None: ...

    def charge(self, seconds: float) -> None: ...

    def follow(self, output: TokenOutput) -> None: ...


class Interruption(NamedTuple):
    """Where a deadline or the client ended thinking, which a reply's tokens cannot tell."""

    reason: ThinkingEnd
    length: int  # the tokens that were known by then


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: list[int]  # all that are known: the prompt, then the output
    guide: Follower | None = None
    computed: int = 0  # how many of them have keys and values in `blocks`
    slot: int = -1
    slot_filled: bool = False
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    block_hashes: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # prefix hits at the first admission
    prompt_scores: list[Scores] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # guesses at the next tokens, for one step
    followers: dict[int, int] = field(default_factory=dict)  # by the hash of the tokens before each
    indexed: int = 0  # how many tokens `followers` has taken in
    answer_now: bool = False
    interruption: Interruption | None = None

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

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still wanted."""
        wanted = 0 if self.request.prompt_logprobs is None else len(self.request.prompt) - 1
        return range(len(self.prompt_scores), wanted)


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int  # past the known tokens if there are drafts
    admitted: bool  # its first step since, so its slot is yet to be filled

    @property
    def picks(self) -> int:
        """How many of its last rows are sampled from: the last known token's, and each draft's."""
        return max(self.end + 1 - max(len(self.sequence.tokens), self.start + 1), 0)

    @property
    def decodes(self) -> bool:
        """Whether its one row is the token that the last step sampled."""
        sequence = self.sequence
        return not self.admitted and self.start + 1 == len(sequence.tokens) > len(sequence.request.prompt)
