"""The model runner on this machine's processors."""

import logging
from pathlib import Path

from fastdeploy_lite import host
from fastdeploy_lite.config import Config
from fastdeploy_lite.model_executor.ops.device import Device
from fastdeploy_lite.request import Vocabulary
from fastdeploy_lite.worker.memory_plan import MemoryPlan, quantized_bytes
from fastdeploy_lite.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)


class CPUMemory(MemoryPlan):
    # Unlike a GPU's, this memory is shared with everything else on the machine.
    DEFAULT_UTILIZATION = 0.5

    def free_bytes(self) -> int:
        return host.free_memory()

    def weight_bytes(self, checkpoint_bytes: int, bits: int) -> int:
        """12 bits for each 16, and room for the tensor being packed."""
        return int(checkpoint_bytes * 0.8) if bits == 16 else quantized_bytes(checkpoint_bytes, bits)

    def cache_bytes(self, reserved: int) -> int:
        return int((self.free_bytes() - reserved) * self._utilization)


class CPUModelRunner(ModelRunner):
    MEMORY = CPUMemory
    CACHE_LAYOUT = "cpu"
    ASYNCHRONOUS = False
    DRAFTS_BY_DEFAULT = True
    LOADS_DRAFT_ASIDE = True
    DEFAULT_SEQS = 64
    DEFAULT_BATCHED_TOKENS = 256

    def __init__(self, device: Device, config: Config, folder: Path, vocabulary: Vocabulary) -> None:
        threads = config.cpu_threads or host.usable_cores()
        device.kernels.use_threads(threads)
        logger.info("Running the %s kernels on %d threads", device.target, threads)
        super().__init__(device, config, folder, vocabulary)
