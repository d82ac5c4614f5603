"""Runs a step's plan through the model. A subclass adds what is particular to its device."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from fastdeploy_lite.config import Config
from fastdeploy_lite.model_executor.models.decoder import Model
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.ops.device import Device
from fastdeploy_lite.model_executor.ops.interface import Activation, Batch
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.request import Finish, Label, Request, Scores, ThinkingEnd, TokenOutput, Vocabulary
from fastdeploy_lite.step import Span, StepPlan, StepResult
from fastdeploy_lite.worker.cache import Cache
from fastdeploy_lite.worker.graphs import Graphs
from fastdeploy_lite.worker.memory_plan import MemoryPlan
from fastdeploy_lite.worker.prompt_scorer import PromptScorer
from fastdeploy_lite.worker.step_input import StepInput
from fastdeploy_lite.worker.weights import Weights

LEAST_PICKS = 32  # for drafts and for scoring prompts, however few the slots
REJECTED = int(Label.REJECTED)
LABELS, FINISHES, THINKING_ENDS = tuple(Label), tuple(Finish), tuple(ThinkingEnd)


class ModelRunner:
    """A step is `forward`, `sample`, `resample` as often as grammars need, and `finish`."""

    MEMORY: ClassVar[type[MemoryPlan]]
    CACHE_LAYOUT: ClassVar[str]
    ASYNCHRONOUS: ClassVar[bool]  # `forward` returns before the device has finished
    DRAFTS_BY_DEFAULT: ClassVar[bool]  # with the draft model
    LOADS_DRAFT_ASIDE: ClassVar[bool]
    DEFAULT_SEQS: ClassVar[int]
    DEFAULT_BATCHED_TOKENS: ClassVar[int]

    can_run_ahead = False  # by `prepare_next`
    is_ahead = False  # the next step's forward pass has begun

    def __init__(self, device: Device, config: Config, folder: Path, vocabulary: Vocabulary) -> None:
        self._device = device
        self.vocabulary = vocabulary
        chooses_slots = not config.max_num_seqs
        self.config = config = replace(
            config,
            max_num_seqs=config.max_num_seqs or self.DEFAULT_SEQS,
            max_num_batched_tokens=config.max_num_batched_tokens or self.DEFAULT_BATCHED_TOKENS,
        )
        self.max_picks = max(config.max_num_seqs, LEAST_PICKS)
        memory = self.MEMORY(device, config)
        self.weights = weights = Weights(device, config, folder, memory, self.max_picks)
        decoder, states, snapshots = weights.decoder, 0, 0
        if decoder.state_bytes:
            sizes = decoder.state_bytes, decoder.snapshot_bytes
            states, snapshots = memory.fit_states(config.max_num_seqs, *sizes, may_cut=chooses_slots)
            self.config = config = replace(config, max_num_seqs=states)
        wanted = config.max_model_len or weights.model.max_position_embeddings
        self._claim_working_memory(wanted)

        block_bytes, method = weights.block_bytes, config.speculative_config.method
        wants_draft = config.speculates and (
            method == "model" or (method == "auto" and self.DRAFTS_BY_DEFAULT)
        )
        draft_bytes = (
            wants_draft and weights.draft_bytes and memory.draft_bytes(weights.draft_bytes, block_bytes)
        )
        blocks = memory.count_blocks(block_bytes, wanted, reserved=draft_bytes)
        kind = b"" if config.splitwise_role == "mixed" else weights.cache_kind(self.CACHE_LAYOUT)
        self._allocate(CacheSize(blocks, states, snapshots), min(wanted, blocks * config.block_size), kind)
        if draft_bytes:
            weights.load_draft(aside=self.LOADS_DRAFT_ASIDE)

    def forward(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._requests[admission.slot] = admission.request
            self._sampler.admit(admission.slot, admission.request, admission.tokens)
        for slot, interruption in plan.interruptions.items():
            self._sampler.interrupt(slot, interruption)
        self._prompt_scores: dict[int, list[Scores]] = {}
        self._run(self.weights.decoder, plan)

    def sample(self) -> None:
        self._sample(self.weights.decoder)

    def resample(self, masks: dict[int, bytes]) -> list[int]:
        """Samples these picks again, and returns every pick's sample."""
        if masks:
            self._sampler.resample(self._input.picks, self._logits[self.weights.decoder], masks)
        return self._sampler.tokens(len(self._picked))

    def finish(self, put_off: Sequence[int] = ()) -> StepResult:
        """Commits the samples, but for these picks and those after them in their spans."""
        if not self._picked:
            self._sampler.outcomes(1)  # waits for the device: after a step, any block may be given away
            return StepResult([], self._prompt_scores)
        self._sampler.post_process(self._input.picks, put_off)
        requests = [self._requests[span.slot] for span in self._picked]
        outcomes = self._sampler.outcomes(len(requests))
        scores = self._sampler.score(self._logits[self.weights.decoder], [each.logprobs for each in requests])
        self._on_sampled(outcomes)
        outputs = [
            TokenOutput(request.id, token, LABELS[label], FINISHES[finish], THINKING_ENDS[end], score)
            for request, (token, label, finish, end), score in zip(requests, outcomes, scores, strict=True)
            if label != REJECTED
        ]
        return StepResult(outputs, self._prompt_scores)

    def draft(self, plan: StepPlan, rivals: int) -> list[list[tuple[int, Scores]]]:
        """The draft model's sample at each span's picks, and its likeliest tokens. No slot's state moves."""
        draft = self.weights.draft
        assert draft
        self._run(draft, plan)
        self._sample(draft)
        scores = filter(None, self._sampler.score(self._logits[draft], [rivals] * len(self._picked)))
        samples = zip(self._sampler.tokens(len(self._picked)), scores, strict=True)
        return [list(islice(samples, span.picks)) for span in plan.spans]

    def prepare_next(self) -> None:
        """Says that the next step will have these same requests, each one position on, unless one ends."""

    def drop_next(self) -> None:
        """Says that it will not after all."""

    def _on_sampled(self, outcomes: list[tuple[int, int, int, int]]) -> None:
        """The device is idle from here on."""

    def _claim_working_memory(self, max_model_len: int) -> None:
        """For a device that must know it before the cache is sized."""

    def _allocate(self, size: CacheSize, max_model_len: int, kind: bytes = b"") -> None:
        device, config = self._device, self.config
        self.cache = Cache(device, self.weights.new_caches(size), size, kind)
        self.max_model_len = max_model_len
        most = (
            self.max_picks,
            config.max_num_batched_tokens,
            config.max_num_seqs * config.blocks_for(max_model_len),
        )
        self._input = StepInput(device, *most, self.weights.model.placed, size.states)
        self._sampler = Sampler(device, self.vocabulary, config.max_num_seqs, max_model_len, self.max_picks)
        self._scorer = PromptScorer(device, self.weights.decoder, self._sampler, self.max_picks)
        self._graphs = Graphs(device)
        self._requests: dict[int, Request] = {}  # by slot
        self._logits: dict[Model, Activation] = {}
        self._picked: list[Span] = []  # each pick's

    def _sample(self, model: Model) -> None:
        if self._picked:
            self._sampler.mask([span.mask for span in self._picked])
            self._sampler.sample(self._input.picks, self._logits[model])

    def _run(self, model: Model, plan: StepPlan) -> None:
        self._batch = self._input.stage(plan.spans, self._requests)
        self._picked = [span for span in plan.spans for _ in range(span.picks)]
        self._launch(model, plan)

    def _launch(self, model: Model, plan: StepPlan) -> None:
        batch, picks = self._batch, self._input.picks
        self._input.upload()
        if plan.has_drafts:
            self._sampler.write_drafts(picks, batch.rows)
        # Every row is then its sequence's last or a draft, which only with ERNIE can be part of an image.
        if batch.rows.count == picks.count and not batch.has_vision:
            self._replay(model)
        else:
            self._compute(model, batch, plan.spans)

    def _replay(self, model: Model) -> None:
        self._graphs.run((model, self._input.picks.count), lambda: self._compute(model, self._batch, []))

    def _compute(self, model: Model, batch: Batch, spans: list[Span]) -> None:
        """`spans` may be left out if none has an image or a prompt to score."""
        placed = list(zip(spans, self._input.first_rows, strict=False))
        images = [image for span, first_row in placed for image in self._images_in(span, first_row)]
        hidden = model.forward(batch, self.cache.layers, images)
        for span, first_row in placed:
            request = self._requests[span.slot]
            if scores := self._scorer.score(request, span, hidden, first_row):
                self._prompt_scores[request.id] = scores
        if self._input.picks.count:
            self._logits[model] = model.logits(self._input.picks, hidden)
        if self.weights.mtp and model is self.weights.decoder:
            self.weights.mtp.follow(batch, self.cache.layers, hidden, images)

    def _images_in(self, span: Span, first_row: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        for tile in self._requests[span.slot].tiles:
            start, end = max(tile.start, span.start), min(tile.end, span.end)
            if start < end:
                embeddings = self.weights.encoder.embeddings(tile)
                yield first_row + start - span.start, embeddings[start - tile.start : end - tile.start]
