"""One step as plain data: what the scheduler tells a runner, and what the runner answers."""

from typing import NamedTuple

from msgspec import Struct

from fastdeploy_lite.request import Request, Scores, ThinkingEnd, TokenOutput

Mask = bytes | None  # a bit for each token that may come next, in words of 32; None if no grammar binds


class Interruption(NamedTuple):
    """Where a deadline or the client ended thinking, which a reply's tokens cannot tell."""

    reason: ThinkingEnd
    length: int  # the tokens that were known by then


class Admission(Struct, frozen=True, array_like=True):
    slot: int
    request: Request  # without its grammars
    tokens: list[int]  # the prompt, and any output from before a preemption


class Span(Struct, frozen=True, array_like=True, gc=False):
    """One request's rows."""

    slot: int
    start: int
    tokens: list[int]
    picks: int  # how many of the last rows are sampled from: the last known token's, and each draft's
    blocks: bytes  # its block table, as int32
    mask: Mask = None  # for the first sample of each pick
    scored: tuple[int, int] = (0, 0)  # the range of prompt positions whose next tokens are to be scored
    # For recurrent layers, whose state is the slot's:
    settled: int = 0  # no position before this one will be computed again
    load: int | None = None  # the snapshot to start from
    saves: dict[int, int] | None = None  # by a number of tokens, the snapshot that takes the state after them

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class StepPlan(Struct, frozen=True, array_like=True):
    spans: list[Span]
    admissions: list[Admission] = []
    interruptions: dict[int, Interruption] = {}  # by slot
    has_drafts: bool = False


class StepResult(Struct, frozen=True, array_like=True):
    outputs: list[TokenOutput]  # each request's token, after those of its drafts that proved right
    prompt_scores: dict[int, list[Scores]]  # by request
