"""Adds draft tokens to a step while each is likelier to save time than to cost it.

A draft token counts only if it equals the real model's sample, so none of this can change a reply. A token
that is right with chance p is worth p of the time that a token now takes, and is drafted if that pays for its
row in the real pass and for any pass of the draft model. The draft model in its turn checks the free guesses,
in rows that cost it little, and each that it agrees with saves a pass.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeGuard

from fastdeploy_lite.model_executor.guided_decoding.guides import Guides
from fastdeploy_lite.request import TokenOutput
from fastdeploy_lite.sequence import Chunk, Sequence
from fastdeploy_lite.spec_decode.estimates import Curve, HitRates, Ledger, PassCosts
from fastdeploy_lite.spec_decode.sources import DraftModel, FixedText, ForcedText, Guess, Repeats, Source
from fastdeploy_lite.worker.model_runner import ModelRunner

ANY_MODEL_GUESS = Guess(0, "model", 0.9)
# A free guess is preferred to a pass of the draft model if it is nearly as good.
NEARLY = 0.9
# The share of the running token rate that each step replaces.
SMOOTHING = 1 / 16
# Drafts must promise this much more than steps without any, since noise makes some prices look low.
CAUTION = 1.1
# A row costs at least this share of a pass, whatever the timings say.
LEAST_ROW_SHARE = 0.03
# A graph's first run allocates, and its second is captured.
GPU_WARM_UP = 2
# For this long after a draft was wanted, no step starts before it is scheduled.
KEEN_STEPS = 8

Lend = Callable[[Sequence], bool]  # finds a cache position for one more draft token


@dataclass(slots=True)
class _Draft:
    sequence: Sequence
    seen: int  # the positions that the draft model has keys and values for
    chance: float = 1  # that all its tokens are right
    choice: Guess | None = None  # for the next position
    modelled: list[Guess] = field(default_factory=list)  # the draft model's, from the next position on
    guesses: list[list[Guess]] = field(default_factory=list)  # for each position, whether taken or not


class Speculator:
    def __init__(self, runner: ModelRunner, guides: Guides) -> None:
        self._guides = guides
        self._options = runner.config.speculative_config
        self._most_rows = min(runner.max_picks, runner.config.max_num_batched_tokens)
        self._ends = frozenset(runner.vocabulary.eos_ids)
        self._model = DraftModel(runner, guides)
        self._repeats = Repeats()
        self._sources: list[Source] = [self._repeats, FixedText(guides)]
        if markers := runner.vocabulary.markers:
            self._sources.append(ForcedText(markers))
        warm_up = GPU_WARM_UP if runner.ASYNCHRONOUS else 0
        self._costs, self._draft_costs, self._hits = PassCosts(warm_up), PassCosts(warm_up), HitRates()
        self._ledger = Ledger()
        self._drafts: list[_Draft] = []
        self._model_yield = 1.0  # the guesses that the draft model has lately given a request in one pass
        self._step = self._batch_size = self._keen_steps = 0
        self._started = self._drafted = self._plain_seconds = self._tokens = self._seconds = 0.0

    @property
    def is_quiet(self) -> bool:
        """Whether it has not wanted a draft for a while."""
        return not self._keen_steps

    def extend(self, chunks: list[Chunk], lend: Lend | None) -> list[Chunk]:
        """Only a step in which every request is decoding has time to spare. Without `lend` it is too late
        for this one, but a draft that it would have had makes the speculator keen."""
        self._drafts, self._keen_steps = [], max(self._keen_steps - 1, 0)
        if len(chunks) > self._options.max_batch_size or not all(chunk.decodes for chunk in chunks):
            return chunks
        self._step += 1
        if self._model.is_loaded:
            self._keen_steps = KEEN_STEPS
            if not lend:
                return chunks
        if not self._ledger.allows(len(chunks)):
            return chunks
        self._started = time.perf_counter()
        self._drafts = active = [_Draft(chunk.sequence, chunk.start) for chunk in chunks]
        rows, costs = len(chunks), self._costs.known(self._step)
        self._plain_seconds = costs.seconds(rows)
        if rows != self._batch_size:
            self._batch_size, self._tokens, self._seconds = rows, 0, 0
        # Every price is reckoned from a step without drafts, so one is timed now and then.
        for _ in range(self._options.num_speculative_tokens if costs.has(rows) else 0):
            plain_rate = len(chunks) / self._plain_seconds
            rate = max(CAUTION * plain_rate, self._tokens / self._seconds if self._seconds else 0)
            active = self._add_tokens(active[: self._most_rows - rows], rows, costs, rate, lend)
            rows += len(active)
            if not (active and costs.covers(rows)):  # larger passes are tried one round at a time
                break
        self._drafted = time.perf_counter()
        if rows == len(chunks):
            return chunks
        return [chunk._replace(end=chunk.end + len(chunk.sequence.drafts)) for chunk in chunks]

    def forget(self, request_id: int) -> None:
        self._repeats.tables.pop(request_id, None)

    def observe(self, outputs: list[TokenOutput]) -> None:
        """Takes the step's outputs, before they are committed."""
        if not self._drafts:
            return
        now = time.perf_counter()
        rows = sum(1 + len(draft.sequence.drafts) for draft in self._drafts)
        size = len(self._drafts)
        plain_seconds = self._plain_seconds if rows > size else now - self._drafted
        self._ledger.record(size, len(outputs) / size - (now - self._started) / plain_seconds)
        self._costs.record(rows, now - self._drafted, self._step)
        self._tokens += (len(outputs) - self._tokens) * SMOOTHING
        self._seconds += (now - self._started - self._seconds) * SMOOTHING
        pending = {draft.sequence.request.id: iter(draft.guesses) for draft in self._drafts}
        for output in outputs:
            guesses = next(pending[output.request_id], ())
            for token, kind, prior in guesses:
                self._hits.record(kind, prior, token == output.token)

    def _add_tokens(
        self, active: list[_Draft], rows: int, costs: Curve, rate: float, lend: Lend | None
    ) -> list[_Draft]:
        """Gives each draft at most one more token, and returns those that took it."""
        for draft in active:
            draft.guesses.append(self._free_guesses(draft.sequence))
            draft.choice = max(draft.guesses[-1], key=self._chance, default=None)
        if not any(draft.choice or self._model.is_loaded for draft in active):
            return []
        seconds, run_worth = self._cheapest_run(active, rows, costs)
        row_price = seconds / len(active) * rate
        if self._model.is_loaded and lend:
            self._ask_model(active, row_price, rate / run_worth, lend)
        return [draft for draft in active if self._take(draft, row_price, lend)]

    def _free_guesses(self, sequence: Sequence) -> list[Guess]:
        return [guess for source in self._sources if (guess := source.guess(sequence))]

    def _cheapest_run(self, active: list[_Draft], rows: int, costs: Curve) -> tuple[float, float]:
        """A dear row may be followed by free ones, so a round is priced as the start of a run of them.

        Returns the run's seconds for each token that it should yield, and that yield over its first round's.
        """
        if self._model.is_loaded:
            goes_on, asking = (
                self._chance(ANY_MODEL_GUESS),
                self._draft_costs.known(self._step).seconds(len(active)) / self._model_yield,
            )
        else:
            goes_on, asking = max(self._chance(draft.choice) for draft in active), 0
        rounds = min(
            self._options.num_speculative_tokens - len(active[0].sequence.drafts),
            (self._most_rows - rows) // len(active),
        )
        runs, worth, before = [], 0.0, costs.seconds(rows)
        for later in range(rounds):
            worth += goes_on**later
            growth = max(costs.seconds(rows + (later + 1) * len(active)) - before, 0)
            runs.append(((growth + later * asking) / worth, worth))
        return min(runs)

    def _ask_model(self, active: list[_Draft], row_price: float, rate: float, lend: Lend) -> None:
        usual = self._chance(ANY_MODEL_GUESS)
        asking = [
            draft
            for draft in active
            if not draft.modelled
            and (self._model.reads_ahead or draft.sequence.end == draft.seen + 1)
            and self._chance(draft.choice) < NEARLY * usual
            and draft.chance * usual > row_price
            and self._may_grow(draft.sequence)
        ]
        costs = self._draft_costs.known(self._step)
        rows = sum(draft.sequence.end - draft.seen for draft in asking)
        gain = self._model_yield * sum(draft.chance * usual - row_price for draft in asking)
        if gain <= costs.seconds(rows) * rate:
            return
        started, share, ahead = time.perf_counter(), costs.seconds(rows) / len(asking), []
        for draft in asking:
            ahead.append(self._look_ahead(draft.sequence, rows, costs, usual * share, lend))
            rows += ahead[-1]
        chunks = [Chunk(draft.sequence, draft.seen, draft.sequence.end, False) for draft in asking]
        for draft, count, guesses in zip(asking, ahead, self._model.guesses(chunks, ahead), strict=True):
            del draft.sequence.drafts[len(draft.sequence.drafts) - count :]
            draft.seen, draft.modelled = draft.sequence.end + len(guesses) - 1, guesses
            self._model_yield += (len(guesses) - self._model_yield) * SMOOTHING
        self._draft_costs.record(rows, time.perf_counter() - started, self._step)

    def _look_ahead(self, sequence: Sequence, rows: int, costs: Curve, worth: float, lend: Lend) -> int:
        """Adds free guesses for the draft model to check, and counts them. A right one is `worth` seconds."""
        first = len(sequence.drafts)
        most = min(self._options.num_speculative_tokens - 1 - first, self._most_rows - rows)
        for size in range(rows, rows + most) if self._model.reads_ahead else ():
            guess = max(self._free_guesses(sequence), key=self._chance, default=None)
            worth *= self._chance(guess)
            price = max(costs.seconds(size + 1) - costs.seconds(size), LEAST_ROW_SHARE * costs.seconds(1))
            if not self._may_follow(guess, sequence) or worth < price or not lend(sequence):
                break
            sequence.drafts.append(guess.token)
        return len(sequence.drafts) - first

    def _take(self, draft: _Draft, row_price: float, lend: Lend | None) -> bool:
        sequence, guess = draft.sequence, draft.choice
        if draft.modelled:
            free, guess = guess, draft.modelled.pop(0)
            if free and free.token == guess.token:
                guess = guess._replace(kind=(guess.kind, "seconded"), prior=(1 + guess.prior) / 2)
            draft.guesses[-1] += guess, ANY_MODEL_GUESS._replace(token=guess.token)
        draft.chance *= self._chance(guess)
        if not self._may_follow(guess, sequence) or draft.chance <= row_price:
            return False
        guide, self._keen_steps = self._guides.get(sequence.request.id), KEEN_STEPS
        if not (lend and lend(sequence)) or (guide and not guide.try_draft(guess.token)):
            return False
        sequence.drafts.append(guess.token)
        return True

    def _chance(self, guess: Guess | None) -> float:
        return self._hits.chance(guess.kind, guess.prior) if guess else 0

    def _may_follow(self, guess: Guess | None, sequence: Sequence) -> TypeGuard[Guess]:
        return guess is not None and guess.token not in self._ends and self._may_grow(sequence)

    def _may_grow(self, sequence: Sequence) -> bool:
        """The real pass adds a token of its own after the drafts."""
        guide = self._guides.get(sequence.request.id)
        return sequence.tokens_left - len(sequence.drafts) > 1 and (not guide or guide.takes_drafts)
