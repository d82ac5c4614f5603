"""Where draft tokens come from. A source guesses the token after a sequence's tokens and drafts."""

import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol

from fastdeploy_lite.model_executor.guided_decoding.guides import Guides
from fastdeploy_lite.model_executor.sampling_noise import waiting_times
from fastdeploy_lite.request import Markers, Scores
from fastdeploy_lite.sequence import Chunk, Sequence
from fastdeploy_lite.step import StepPlan
from fastdeploy_lite.worker.model_runner import ModelRunner

# The lengths of match that are looked for, each with a first idea of how often it goes on.
MATCHES = ((8, 0.8), (4, 0.6), (2, 0.4), (1, 0.25))
INDEXED_PROMPT_TOKENS = 8192
RIVALS = 4
# By how far the draft's token led the race, in steps of this many nats.
LEAD_STEP = 0.25
LEAD_PRIORS = (0.6, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99)


class Guess(NamedTuple):
    token: int
    kind: Hashable  # guesses of one kind are about equally often right
    prior: float  # how often, until that has been measured


class Source(Protocol):
    def guess(self, sequence: Sequence) -> Guess | None: ...


def _tail(sequence: Sequence, length: int) -> tuple[int, ...]:
    return (*sequence.tokens[-length:], *sequence.drafts)[-length:]


class Repeats:
    """What followed the same tokens last time, in the prompt or the reply."""

    def __init__(self) -> None:
        # For each request: how many tokens have been taken in, and each by the hash of those before it.
        self.tables: dict[int, tuple[int, dict[int, int]]] = {}

    def guess(self, sequence: Sequence) -> Guess | None:
        tokens, longest = sequence.tokens, MATCHES[0][0]
        indexed, followers = self.tables.get(sequence.request.id) or (0, {})
        for end in range(max(indexed, len(tokens) - INDEXED_PROMPT_TOKENS), len(tokens)):
            before = tuple(tokens[max(end - longest, 0) : end])
            for length, _ in MATCHES:
                followers[hash(before[-length:])] = tokens[end]
        self.tables[sequence.request.id] = len(tokens), followers
        tail = _tail(sequence, longest)
        for length, prior in MATCHES:
            if (token := followers.get(hash(tail[-length:]))) is not None:
                return Guess(token, ("repeat", length), prior)
        return None


class ForcedText:
    """The rest of a wrap-up or a closer that seems to have begun."""

    def __init__(self, markers: Markers) -> None:
        self._closer = markers.closer

    def guess(self, sequence: Sequence) -> Guess | None:
        phrase = sequence.request.thinking_rules.wrap_up + self._closer
        if len(phrase) == 1:
            return None
        tail = _tail(sequence, len(phrase))
        for length in range(len(phrase) - 1, 0, -1):
            if tail[-1] == phrase[length - 1] and tail[-length:] == phrase[:length]:
                return Guess(phrase[length], ("forced", min(length, 3)), 0.95 if length > 1 else 0.3)
        return None


class FixedText:
    """What a grammar leaves no choice about. It fixes characters, which the model may cut otherwise."""

    def __init__(self, guides: Guides) -> None:
        self._guides = guides

    def guess(self, sequence: Sequence) -> Guess | None:
        token = guide.fixed_token() if (guide := self._guides.get(sequence.request.id)) else None
        return None if token is None else Guess(token, "grammar", 0.85)


class DraftModel:
    """An MTP head or the model's 4-bit copy, which samples by the same rules and with the same noise.

    It reads the real model's cache, and writes only positions that the real model then overwrites.
    """

    def __init__(self, runner: ModelRunner, guides: Guides) -> None:
        self._runner = runner
        self._guides = guides

    @property
    def is_loaded(self) -> bool:
        return self._runner.weights.draft is not None

    @property
    def reads_ahead(self) -> bool:
        """Whether it can take in tokens that another source drafted."""
        return bool(self._runner.weights.draft and self._runner.weights.draft.reads_ahead)

    def guesses(self, chunks: list[Chunk], ahead: list[int]) -> list[list[Guess]]:
        """One pass. Each chunk has the rows that it has not seen, and ends in `ahead` cheap guesses.

        Its guesses start in the place of those, and go on for as long as it agrees with them.
        """
        spans = [chunk.span(self._guides.mask_of(chunk.sequence.request.id)) for chunk in chunks]
        plan = StepPlan(spans, has_drafts=any(chunk.sequence.drafts for chunk in chunks))
        runs: list[list[Guess]] = []
        for chunk, count, samples in zip(chunks, ahead, self._runner.draft(plan, RIVALS), strict=True):
            runs.append([])
            first = chunk.end - count
            cheap = [*chunk.sequence.drafted_from(first), None]
            for position, (token, scores) in enumerate(samples[-1 - count :], first):
                lead = _lead(chunk.sequence, position, token, scores)
                rank = min(int(lead / LEAD_STEP), len(LEAD_PRIORS) - 1)
                runs[-1].append(Guess(token, ("model", rank), LEAD_PRIORS[rank]))
                if token != cheap[position - first]:
                    break
        return runs


def _lead(sequence: Sequence, position: int, token: int, scores: Scores) -> float:
    """How much the real model's logits must differ from the draft's for a likely rival to win instead."""
    request = sequence.request
    logprobs = dict(zip(scores.top_ids, scores.top_logprobs, strict=True))
    logprobs.pop(token, None)
    results = [scores.logprob, *logprobs.values()]
    if temperature := request.sampling.temperature:
        generated = position - len(request.prompt)
        times = waiting_times([token, *logprobs], request.sampling.seed, request.choice, generated)
        results = [result - temperature * math.log(time) for result, time in zip(results, times, strict=True)]
    return max(results[0] - max(results[1:], default=results[0]), 0)
