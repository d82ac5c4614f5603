"""The model runner on one NVIDIA GPU."""

from array import array

from fastdeploy_lite.model_executor.models.decoder import Model
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.request import MAX_TOP_LOGPROBS, Request, Sampling
from fastdeploy_lite.step import Admission, Span, StepPlan
from fastdeploy_lite.worker.memory_plan import MemoryPlan, quantized_bytes
from fastdeploy_lite.worker.model_runner import REJECTED, ModelRunner
from fastdeploy_lite.worker.step_input import Limits

LOADING_BYTES = 2**30
# For what a largest step does not allocate: graphs, and the activations of the draft model and of images.
MARGIN_BYTES = 2**29


class GPUMemory(MemoryPlan):
    DEFAULT_UTILIZATION = 0.9

    def free_bytes(self) -> int:
        return int(self._device.kernels.device_memory(False))

    def weight_bytes(self, checkpoint_bytes: int, bits: int) -> int:
        return min(checkpoint_bytes, quantized_bytes(checkpoint_bytes, bits)) + LOADING_BYTES

    def cache_bytes(self, reserved: int) -> int:
        """As in FastDeploy, the utilization is of the whole GPU, and counts what is already in use."""
        spared = self._device.kernels.device_memory(True) * (1 - self._utilization)
        return max(0, int(self.free_bytes() - reserved - spared - MARGIN_BYTES))


class GPUModelRunner(ModelRunner):
    MEMORY = GPUMemory
    CACHE_LAYOUT = "gpu"
    ASYNCHRONOUS = True
    DRAFTS_BY_DEFAULT = False
    LOADS_DRAFT_ASIDE = False  # it takes moments, and the stream cannot be shared with a capture
    DEFAULT_SEQS = 256
    DEFAULT_BATCHED_TOKENS = 2048

    _ahead: list[tuple[Span, int]]  # the last step's spans, each with the token that followed

    def prepare_next(self) -> None:
        """Its forward pass then starts the moment this step's tokens are known, and runs while the host
        commits them and schedules that very step."""
        self._input.advance(self._picked)
        self._is_prepared = True

    def drop_next(self) -> None:
        if self.is_ahead:
            self._sampler.outcomes(1)  # waits, since it writes to blocks that may now be given away
        self._is_prepared = self.is_ahead = False

    def _on_sampled(self, outcomes: list[tuple[int, int, int, int]]) -> None:
        tokens = [token for token, label, finish, _ in outcomes if label != REJECTED and not finish]
        if self._is_prepared and len(tokens) == len(outcomes):
            self._input.upload(tokens)
            self._replay(self.weights.decoder)
            self._ahead, self.is_ahead = list(zip(self._picked, tokens, strict=True)), True
        self._is_prepared = False

    def _launch(self, model: Model, plan: StepPlan) -> None:
        has_begun = self.is_ahead and model is self.weights.decoder and self._is_what_began(plan.spans)
        self.is_ahead = False
        if not has_begun:
            super()._launch(model, plan)

    def _is_what_began(self, spans: list[Span]) -> bool:
        return len(spans) == len(self._ahead) and all(
            (span.slot, span.start, span.tokens, span.picks) == (last.slot, last.start + 1, [token], 1)
            and span.blocks.startswith(last.blocks)
            and (span.saves or {}).get(span.end) == (last.saves or {}).get(span.end)
            for span, (last, token) in zip(spans, self._ahead, strict=True)
        )

    def _claim_working_memory(self, max_model_len: int) -> None:
        """Runs a largest step, since kernels allocate at their first use and keep what they have.

        The rows share one block and one recurrent state, whose contents do not matter.
        """
        config = self.config
        if config.num_gpu_blocks_override:
            return
        self._allocate(CacheSize(1, int(bool(self.weights.decoder.state_bytes))), max_model_len)
        length = max_model_len - 1  # as long as a context gets
        most_rows = config.max_num_batched_tokens
        most_slots = min(config.max_num_seqs, most_rows)
        request = Request(0, [0] * length, 1, Sampling(presence_penalty=1), logprobs=MAX_TOP_LOGPROBS)
        blocks = (array("i", [0]) * config.blocks_for(length)).tobytes()
        for rows, slots in ((most_rows, 1), (most_rows, most_slots), (most_slots, most_slots)):
            sizes = [min(rows // slots + (slot < rows % slots), length) for slot in range(slots)]
            spans = [
                Span(slot, length - size, [0] * size, 1, blocks, settled=length - 1)
                for slot, size in enumerate(sizes)
            ]
            self.forward(StepPlan(spans, [Admission(slot, request, request.prompt) for slot in range(slots)]))
            self.sample()
            self.finish()

    def _allocate(self, size: CacheSize, max_model_len: int, kind: bytes = b"") -> None:
        super()._allocate(size, max_model_len, kind)
        self._is_prepared = False
        placed = self.weights.model.placed
        self.can_run_ahead = not (placed and placed.expert_tokens)  # or a row's experts follow its token
        tokens, slots = len(self.vocabulary.token_bytes), self.config.max_num_seqs
        self._input.limits = Limits(
            tokens,
            self.config.block_size,
            size.blocks,
            slots,
            max_model_len,
            size.snapshots,
            self.weights.pending,
        )
