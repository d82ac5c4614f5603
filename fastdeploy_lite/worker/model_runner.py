"""Runs a step's chunks through the model. A subclass adds what is particular to its device."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from threading import Thread
from typing import ClassVar

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace
from numpy.typing import NDArray
from tqdm import tqdm

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder
from fastdeploy_lite.model_executor.models.families import ModelConfig, read_model_config
from fastdeploy_lite.model_executor.models.image_encoder import ImageEncoder
from fastdeploy_lite.model_executor.models.vision_config import ErnieVision
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import GPU_TARGET, Device, Records
from fastdeploy_lite.model_executor.ops.interface import Activation, Batch
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.pre_and_post_process import Sampler
from fastdeploy_lite.request import Finish, Label, Scores, ThinkingEnd, TokenOutput, Vocabulary
from fastdeploy_lite.sequence import Chunk, Sequence
from fastdeploy_lite.worker.background_load import load_in_background
from fastdeploy_lite.worker.graphs import Graphs
from fastdeploy_lite.worker.guided_sampling import first_masks, sample_within_grammars
from fastdeploy_lite.worker.memory_plan import MemoryPlan, quantized_bytes
from fastdeploy_lite.worker.step_input import StepInput

LEAST_PICKS = 32  # for drafts and for scoring prompts, however few the slots
BITS = {None: 16, "wint8": 8, "wint4": 4}
DRAFT_BITS = 4
REJECTED = int(Label.REJECTED)
LABELS, FINISHES, THINKING_ENDS = tuple(Label), tuple(Finish), tuple(ThinkingEnd)


class ModelRunner:
    MEMORY: ClassVar[type[MemoryPlan]]
    ASYNCHRONOUS: ClassVar[bool]  # `forward` returns before the device has finished
    DRAFTS_BY_DEFAULT: ClassVar[bool]  # with the draft model
    DEFAULT_SEQS: ClassVar[int]
    DEFAULT_BATCHED_TOKENS: ClassVar[int]

    def __init__(self, device: Device, config: Config, folder: Path, vocabulary: Vocabulary) -> None:
        self._device = device
        self.vocabulary = vocabulary
        self.config = config = replace(
            config,
            max_num_seqs=config.max_num_seqs or self.DEFAULT_SEQS,
            max_num_batched_tokens=config.max_num_batched_tokens or self.DEFAULT_BATCHED_TOKENS,
        )
        model = read_model_config(folder)
        if (config.max_model_len or 0) > model.max_position_embeddings:
            raise StartupError(
                f"--max-model-len is {config.max_model_len:,}, but the model's limit is "
                f"{model.max_position_embeddings:,}."
            )
        checkpoint, bits = Checkpoint(folder), BITS[config.quantization]
        memory = self.MEMORY(device, config)
        memory.check_weights(checkpoint.bytes, bits)
        self.max_picks = max(config.max_num_seqs, LEAST_PICKS)
        ops = NativeOps(device, config.max_num_batched_tokens, self.max_picks, bits)
        with tqdm(
            desc="Loading", total=checkpoint.bytes, unit="B", unit_scale=True, delay=1, mininterval=0.5
        ) as bar:
            checkpoint.on_read = bar.update
            self._decoder = Decoder(model, checkpoint, ops, config.block_size)
            if model.vision:
                self._encoder = ImageEncoder(model, checkpoint, lambda rows: NativeOps(device, rows, 1))

        self.block_bytes = self._decoder.shape.block_bytes * model.num_hidden_layers
        self.cache_kind = b""
        if config.splitwise_role != "mixed":  # the fingerprint reads from every tensor
            kind = (device.target == GPU_TARGET, config.block_size, bits, model, checkpoint.fingerprint())
            self.cache_kind = sha256(msgpack.encode(kind)).digest()
        wanted = config.max_model_len or model.max_position_embeddings
        draft_bytes = 0
        if bits > DRAFT_BITS and self._wants_draft:
            draft_bytes = memory.draft_bytes(quantized_bytes(checkpoint.bytes, DRAFT_BITS), self.block_bytes)
        self.num_blocks = memory.count_blocks(self.block_bytes, wanted, reserved=draft_bytes)
        self.max_model_len = min(wanted, self.num_blocks * config.block_size)
        self._caches = self._decoder.new_caches(self.num_blocks)

        most_blocks = config.max_num_seqs * config.blocks_for(self.max_model_len)
        placed = model.vision if isinstance(model.vision, ErnieVision) else None
        self._input = StepInput(device, self.max_picks, config.max_num_batched_tokens, most_blocks, placed)
        self._prompt_picks = Records(device, layout.PICK, self.max_picks)
        self._logits: dict[Decoder, Activation] = {}
        self._graphs = Graphs(device)
        self._sampler = Sampler(device, vocabulary, config.max_num_seqs, self.max_model_len, self.max_picks)
        self._draft: Decoder | None = None
        self._draft_loader: Thread | None = None
        if draft_bytes:
            self._load_draft(model, checkpoint)

    @property
    def draft_ready(self) -> bool:
        return self._draft is not None

    @property
    def building_draft(self) -> bool:
        return self._draft_loader is not None and self._draft_loader.is_alive()

    def forward(self, chunks: list[Chunk]) -> None:
        self._sampler.prepare(chunks)
        self._run(self._decoder, chunks)

    def sample(self, chunks: list[Chunk]) -> list[TokenOutput]:
        """Returns each sequence's token, after those of its drafts that proved right."""
        sequences = _by_pick(chunks)
        if not sequences:
            self._sampler.outcomes(1)  # waits for the device: after a step, any block may be given away
            return []
        put_off = sample_within_grammars(
            self._sampler, self._input.picks, self._logits[self._decoder], sequences
        )
        self._sampler.post_process(self._input.picks, put_off)
        tops = [sequence.request.logprobs for sequence in sequences]
        outcomes = self._sampler.outcomes(len(sequences))
        scores = self._sampler.score(self._logits[self._decoder], tops)
        outputs, finished = [], None
        for sequence, (token, label, finish, end), score in zip(sequences, outcomes, scores, strict=True):
            if label == REJECTED or sequence is finished:
                continue
            output = TokenOutput(
                sequence.request.id, token, LABELS[label], FINISHES[finish], THINKING_ENDS[end], score
            )
            if sequence.guide:
                sequence.guide.follow(output)
                finished = sequence if output.finish else None
            outputs.append(output)
        return outputs

    def draft(self, chunks: list[Chunk], rivals: int) -> list[tuple[int, Scores]]:
        """The draft model's sample after each chunk, and its likeliest tokens. No slot's state moves."""
        assert self._draft
        self._run(self._draft, chunks)
        masks = first_masks(_by_pick(chunks))
        self._sampler.mask(masks)
        self._sampler.sample(self._input.picks, self._logits[self._draft])
        scores = list(filter(None, self._sampler.score(self._logits[self._draft], [rivals] * len(masks))))
        outcomes = self._sampler.outcomes(len(masks))
        return [
            (outcomes[end - 1][0], scores[end - 1]) for end in accumulate(chunk.picks for chunk in chunks)
        ]

    def copy_blocks(self, blocks: list[int], host: NDArray[np.uint8], *, to_device: bool) -> None:
        """`host` is [layer][block]. Safe beside a step that does not write these blocks."""
        if blocks:
            ids, layers = np.array(blocks, layout.INDEX), host.reshape(len(self._caches), -1)
            self._device.kernels.copy_blocks(ids, layers, to_device, *self._caches)

    @property
    def _wants_draft(self) -> bool:
        method = self.config.speculative_config.method
        return self.config.speculates and (method == "model" or (method == "auto" and self.DRAFTS_BY_DEFAULT))

    def _load_draft(self, model: ModelConfig, checkpoint: Checkpoint) -> None:
        # A GPU quantizes in moments, and its stream cannot be shared with a step that is being captured.
        aside = self._device.target != GPU_TARGET
        ops = NativeOps(self._device, self.max_picks, self.max_picks, DRAFT_BITS, in_background=aside)

        def load() -> None:
            self._draft = Decoder(model, checkpoint, ops, self.config.block_size, drafts_for=self._decoder)

        if aside:
            self._draft_loader = load_in_background(checkpoint, load)
        else:
            load()

    def _run(self, decoder: Decoder, chunks: list[Chunk]) -> None:
        batch, picks = self._input.write(chunks), self._input.picks
        if any(chunk.sequence.drafts for chunk in chunks):
            self._sampler.write_drafts(picks, batch.rows)
        # Every row is then its sequence's last or a draft, which only with ERNIE can be part of an image.
        if batch.rows.count == picks.count and not batch.has_vision:
            self._graphs.run((decoder, picks.count), lambda: self._compute(decoder, batch, []))
        else:
            self._compute(decoder, batch, chunks)

    def _compute(self, decoder: Decoder, batch: Batch, chunks: list[Chunk]) -> None:
        """`chunks` may be left out if none has an image or a prompt to score."""
        placed = list(zip(chunks, self._input.first_rows, strict=False))
        images = [image for chunk, first_row in placed for image in self._images_in(chunk, first_row)]
        hidden = decoder.forward(batch, self._caches, images)
        for chunk, first_row in placed:
            self._score_prompt(chunk, hidden, first_row)
        if self._input.picks.count:
            self._logits[decoder] = decoder.logits(self._input.picks, hidden)

    def _images_in(self, chunk: Chunk, first_row: int) -> Iterator[tuple[int, NDArray[np.float32]]]:
        for tile in chunk.sequence.request.tiles:
            start, end = max(tile.start, chunk.start), min(tile.end, chunk.end)
            if start < end:
                embeddings = self._encoder.embeddings(tile)
                yield first_row + start - chunk.start, embeddings[start - tile.start : end - tile.start]

    def _score_prompt(self, chunk: Chunk, hidden: Activation, first_row: int) -> None:
        sequence = chunk.sequence
        while positions := range(sequence.unscored.start, min(sequence.unscored.stop, chunk.end)):
            positions = positions[: self.max_picks]
            picks = [
                (first_row + position - chunk.start, sequence.slot, position + 1) for position in positions
            ]
            logits = self._decoder.logits(self._prompt_picks.write(np.array(picks, layout.PICK)), hidden)
            self._sampler.propose([sequence.tokens[position + 1] for position in positions])
            scores = self._sampler.score(logits, [sequence.request.prompt_logprobs] * len(positions))
            sequence.prompt_scores += filter(None, scores)


def _by_pick(chunks: list[Chunk]) -> list[Sequence]:
    return [chunk.sequence for chunk in chunks for _ in range(chunk.picks)]
