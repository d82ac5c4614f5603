"""A request inside the engine, and the part of it that one step computes."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.request import Request, Scores, TokenOutput


class Follower(Protocol):
    """A request's `Guide`, as the layers below it see it."""

    @property
    def ready(self) -> bool: ...

    def mask(self) -> NDArray[np.uint32] | None: ...

    def follow(self, output: TokenOutput) -> None: ...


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

    @property
    def unscored(self) -> range:
        """The prompt positions whose logits are still wanted."""
        wanted = 0 if self.request.prompt_logprobs is None else len(self.request.prompt) - 1
        return range(len(self.prompt_scores), wanted)


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    admitted: bool  # its first step since, so its slot is yet to be filled

    @property
    def samples(self) -> bool:
        return self.end == len(self.sequence.tokens)
