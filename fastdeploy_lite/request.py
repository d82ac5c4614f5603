"""What the engine is asked and what it answers. Everything here is already validated and in token ids."""

import json
from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any

from msgspec import Struct

from fastdeploy_lite.errors import RequestError
from fastdeploy_lite.layout_header import CONSTANTS
from fastdeploy_lite.reply_formats import USUAL, Calls

MAX_STOP_TOKENS = CONSTANTS["kMaxStopTokens"]
MAX_BIASES = CONSTANTS["kMaxBiases"]
MAX_BAD_WORD_TOKENS = CONSTANTS["kMaxBadWordTokens"]
MAX_MARKER_TOKENS = CONSTANTS["kMaxMarkerTokens"]
MAX_PHRASE_TOKENS = CONSTANTS["kMaxPhraseTokens"]
MAX_HIDDEN_RUNS = CONSTANTS["kMaxHiddenRuns"]
MAX_TOP_LOGPROBS = CONSTANTS["kMaxTopLogprobs"]
MAX_CONSTRAINT_CHARACTERS = 2**20
SLOWEST_TOKEN_SECONDS = 0.06  # for a grammar to judge
UNLIMITED = -1
SMALLEST_PATCH_BYTES = 3 * 14 * 14  # of any image encoder's


class Phase(IntEnum):
    """Where the prompt leaves the model."""

    UNDECIDED = 0
    THINKING = 1
    ANSWERING = 2


class Label(IntEnum):
    REJECTED = CONSTANTS["kRejected"]
    MARKER = CONSTANTS["kMarker"]
    THINKING = CONSTANTS["kThinking"]
    ANSWER = CONSTANTS["kAnswer"]
    TOOL_CALL = auto()
    CALL_OR_ANSWER = auto()  # whichever the next token with another label is


class Finish(IntEnum):
    UNFINISHED = CONSTANTS["kUnfinished"]
    STOP = CONSTANTS["kStop"]
    LENGTH = CONSTANTS["kLength"]
    COMPLETE = auto()  # the grammar is finished
    STUCK = auto()  # the grammar allows no token
    PREEMPTED = auto()  # on a decode node
    TOO_SLOW = auto()  # the grammar is


class ThinkingEnd(IntEnum):
    NOT_HERE = CONSTANTS["kNotHere"]
    MODEL = CONSTANTS["kByModel"]
    BUDGET = CONSTANTS["kByBudget"]
    DEADLINE = CONSTANTS["kByDeadline"]
    LOOP = CONSTANTS["kByLoop"]
    CLIENT = CONSTANTS["kByClient"]


class Markers(Struct, frozen=True):
    """The tokens around a model's thinking."""

    think_start_id: int | None
    think_end_id: int
    closer: tuple[int, ...]  # all that is written to end thinking, think_end_id among it
    answer_opener: tuple[int, ...] = ()  # the model may begin its answer with these, or call a tool instead
    answer_end_id: int | None = None  # follows the answer and a line break; only calls may come after it

    def still_to_write(self, phase: Phase) -> int:
        """The most markers that can come before the answer."""
        return (phase == Phase.UNDECIDED) + len(self.closer) + len(self.answer_opener)


class Vocabulary(Struct, frozen=True):
    """What the engine must know of the tokenizer."""

    token_bytes: list[bytes]  # by id; empty for a token that shows no text
    eos_ids: tuple[int, ...]
    markers: Markers | None  # None: the model cannot reason
    calls: Calls = USUAL.calls
    call_ids: dict[str, int] = {}  # of the markers of `calls` that are one token each
    hidden_runs: tuple[tuple[int, int], ...] = ()  # the first and last ids of tokens that no answer may have

    @property
    def call_opener_id(self) -> int | None:
        return self.call_ids.get(self.calls.opener)


class ConstraintKind(IntEnum):
    JSON = 0
    REGEX = 1
    CHOICE = 2
    GRAMMAR = 3
    STRUCTURAL_TAG = 4
    TOOL_CALLS = 5


class Constraint(Struct, frozen=True):
    """The one part of a request that only the engine can judge."""

    kind: ConstraintKind
    source: str  # as JSON
    param: str  # the field that errors name

    @classmethod
    def of(cls, kind: ConstraintKind, source: Any, param: str) -> "Constraint":
        text = json.dumps(source, ensure_ascii=False, separators=(",", ":"))
        if len(text) > MAX_CONSTRAINT_CHARACTERS:
            raise RequestError(
                f"{param} is over the limit of {MAX_CONSTRAINT_CHARACTERS:,} characters.", param
            )
        return cls(kind, text, param)


class Sampling(Struct, frozen=True):
    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    bad_words: list[list[int]] = []
    stop_token_ids: list[int] = []
    min_tokens: int = 0
    ignore_eos: bool = False


class ThinkingRules(Struct, frozen=True):
    """What, besides the budget, prolongs or ends one request's thinking."""

    min_tokens: int = 0
    wait: tuple[int, ...] = ()  # written in place of a closer that comes before `min_tokens`
    wrap_up: tuple[int, ...] = ()  # the last thoughts before a forced closer
    max_seconds: float | None = None
    loop_guard: bool = False
    closes_on_new_line: bool = False  # a closer that the model writes within a line becomes a line break
    call_opener: int | None = None  # it ends the thinking, and is the answer's first token


class Tile(Struct, frozen=True):
    """An image or a square of one, which stands for the prompt's tokens from `start` to `end`."""

    start: int
    end: int
    digest: bytes
    pixels: bytes
    size: tuple[int, int] | None = None  # height and width, for an encoder that takes any


class Ticket(Struct, frozen=True, tag=True, array_like=True):
    """Where a prefill node keeps a call's blocks."""

    host: str
    port: int
    lease: str


class Request(Struct, frozen=True):
    """One choice of one prompt."""

    id: int
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    choice: int = 0
    phase: Phase = Phase.ANSWERING
    thinking_budget: int = 0
    thinking_rules: ThinkingRules = ThinkingRules()
    thinking_end: ThinkingEnd = ThinkingEnd.NOT_HERE  # why the prompt was given a closer, if it was
    max_answer_tokens: int | None = None
    arrived: float = 0  # by time.monotonic(), which a machine's processes share
    logprobs: int | None = None  # how many alternatives; None: no log-probabilities at all
    prompt_logprobs: int | None = None
    answer_format: Constraint | None = None
    tool_calls: Constraint | None = None
    must_call: bool = False
    tiles: list[Tile] = []
    call: int | None = None  # the first request of its API call. None: it is alone
    priority: int = 0  # lower goes sooner
    salt: bytes = bytes(32)  # only requests with the same one share blocks
    lease: str | None = None  # on a prefill node: keep the prompt's blocks under this name
    pull: Ticket | None = None  # on a decode node
    ends_lease: bool = False  # the last request of its call


class Scores(Struct, frozen=True, array_like=True):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class PromptReport(Struct, frozen=True, array_like=True):
    cached_tokens: int
    scores: list[Scores]  # from the second prompt token on, if asked for


class TokenOutput(Struct, array_like=True):
    request_id: int
    token: int
    label: Label
    finish: Finish
    thinking_end: ThinkingEnd
    scores: Scores | None = None
    prompt: PromptReport | None = None  # with a request's first token
    call_text: bytes | None = None  # in place of its own, where that is hidden or spells arguments in tags


class EngineLimits(Struct, frozen=True):
    """What is known only once the model is loaded."""

    max_model_len: int
    step_tokens: int
    token_seconds: float  # a step of one token, when the engine was cold
    transfer_port: int
    slots: int
    blocks: int

    def slowest_step_seconds(self, tiles: Iterable[Tile] = ()) -> float:
        """No step can take longer than its tokens, and the patches of its `tiles`, would one at a time."""
        # A tile is encoded whole, even if the step has only one of its tokens.
        patches = max(
            (
                len(tile.pixels) / SMALLEST_PATCH_BYTES * (self.step_tokens // (tile.end - tile.start) + 2)
                for tile in tiles
            ),
            default=0,
        )
        return self.token_seconds * (self.step_tokens + patches)


class EngineStats(Struct, array_like=True):
    running: int = 0
    waiting: int = 0
    free_blocks: int = 0  # that no request holds
    empty_blocks: int = 0  # that hold no prefix either
    leases: int = 0
    draft_ready: bool = True  # false only while the draft model is being built
    admitted: dict[int, float] = {}  # when requests were first computed, until that has been reported
    # Totals since the start.
    preemptions: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    pulled_blocks: int = 0
    missed_blocks: int = 0
    failed_pulls: int = 0
    pull_seconds: float = 0
