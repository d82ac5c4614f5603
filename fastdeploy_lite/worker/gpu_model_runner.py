"""The model runner on one NVIDIA GPU."""

from array import array

from fastdeploy_lite.request import MAX_TOP_LOGPROBS, Request, Sampling
from fastdeploy_lite.step import Admission, Span, StepPlan
from fastdeploy_lite.worker.cache import Cache
from fastdeploy_lite.worker.memory_plan import MemoryPlan, quantized_bytes
from fastdeploy_lite.worker.model_runner import ModelRunner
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

    def _claim_working_memory(self, max_model_len: int) -> None:
        """Runs a largest step, since kernels allocate at their first use and keep what they have.

        The rows share one block, whose contents do not matter.
        """
        config = self.config
        if config.num_gpu_blocks_override:
            return
        self._allocate(Cache(self._device, self.weights.decoder, 1), max_model_len)
        length = max_model_len - 1  # as long as a context gets
        slots = min(config.max_num_seqs, config.max_num_batched_tokens)
        request = Request(0, [0] * length, 1, Sampling(presence_penalty=1), logprobs=MAX_TOP_LOGPROBS)
        blocks = (array("i", [0]) * config.blocks_for(length)).tobytes()
        for rows in (config.max_num_batched_tokens, slots):
            sizes = [min(rows // slots + (slot < rows % slots), length) for slot in range(slots)]
            spans = [Span(slot, length - size, [0] * size, 1, blocks) for slot, size in enumerate(sizes)]
            self.forward(StepPlan(spans, [Admission(slot, request, request.prompt) for slot in range(slots)]))
            self.sample()
            self.finish()

    def _allocate(self, cache: Cache, max_model_len: int) -> None:
        super()._allocate(cache, max_model_len)
        tokens, slots = len(self.vocabulary.token_bytes), self.config.max_num_seqs
        self._input.limits = Limits(tokens, self.config.block_size, cache.blocks, slots, max_model_len)
