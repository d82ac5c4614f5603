"""Shares a device's memory among the weights, the draft model and the cache."""

import logging
from abc import ABC, abstractmethod
from typing import ClassVar

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.ops.device import Device

logger = logging.getLogger(__name__)

# The draft model is skipped if it would take more than this share of the memory that the weights leave.
DRAFT_MEMORY_SHARE = 0.4
# Of the cache's memory, recurrent layers take at most this for running sequences, and as much for snapshots.
STATE_SHARE = 1 / 3
SNAPSHOTS_PER_SLOT = 4


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:.{1 if size >= 1e9 else 2}f} GB"


def quantized_bytes(checkpoint_bytes: int, bits: int) -> int:
    """A bit more for each weight covers the scales, and an embedding with more bits."""
    return checkpoint_bytes * (bits + 1) // 16


class MemoryPlan(ABC):
    DEFAULT_UTILIZATION: ClassVar[float]

    def __init__(self, device: Device, config: Config) -> None:
        self._device = device
        self._config = config
        self._utilization = config.gpu_memory_utilization or self.DEFAULT_UTILIZATION
        self._state_bytes = 0

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def weight_bytes(self, checkpoint_bytes: int, bits: int) -> int:
        """The most memory that loading takes."""

    @abstractmethod
    def cache_bytes(self, reserved: int) -> int:
        """The memory to give the cache, now that all weights but `reserved` bytes are loaded."""

    def check_weights(self, checkpoint_bytes: int, bits: int) -> None:
        self._require(
            self.weight_bytes(checkpoint_bytes, bits), "The model", "Free some, or try --quantization."
        )

    def fit_states(
        self, slots: int, state_bytes: int, snapshot_bytes: int, *, may_cut: bool
    ) -> tuple[int, int]:
        """Sets memory aside for recurrent layers, and returns how many slots and snapshots they get."""
        config, share = self._config, int(STATE_SHARE * self.cache_bytes(0))
        if may_cut:
            slots = max(min(slots, share // state_bytes), 1)
        is_needed = config.enable_prefix_caching or config.splitwise_role != "mixed"
        most = min(share // snapshot_bytes, SNAPSHOTS_PER_SLOT * max(slots, 16)) if is_needed else 0
        snapshots = config.num_state_snapshots or max(most, 1)
        self._state_bytes = slots * state_bytes + snapshots * snapshot_bytes
        what = f"Recurrent state for {slots:,} replies at once and {snapshots:,} snapshots"
        self._require(self._state_bytes, what, "Lower --max-num-seqs or --num-state-snapshots.")
        logger.info("%s takes up to %s", what, _gigabytes(self._state_bytes))
        return slots, snapshots

    def draft_bytes(self, size: int, block_bytes: int) -> int:
        """`size`, or 0 if there is no room for the draft model. A cache that was asked for comes first."""
        config, free = self._config, self.free_bytes()
        if config.num_gpu_blocks_override:
            blocks, room = config.num_gpu_blocks_override, free - size - self._state_bytes
        else:
            blocks, room = config.blocks_for(config.max_model_len or 1), self._room_for_blocks(size)
        if size > DRAFT_MEMORY_SHARE * free or blocks * block_bytes > room:
            logger.info("No draft model: it would take %s of the %s left", _gigabytes(size), _gigabytes(free))
            return 0
        return size

    def count_blocks(self, block_bytes: int, max_model_len: int, reserved: int) -> int:
        config = self._config
        per_sequence = config.blocks_for(max_model_len)
        blocks = config.num_gpu_blocks_override or min(
            self._room_for_blocks(reserved) // block_bytes, config.max_num_seqs * per_sequence
        )
        self._require(
            blocks * block_bytes + self._state_bytes,
            f"A cache of {blocks:,} blocks",
            "Lower --num-gpu-blocks-override.",
        )
        if blocks < (per_sequence if config.max_model_len else 1):
            raise StartupError(
                f"The cache holds {blocks * config.block_size:,} tokens, too few for one request of "
                f"{max_model_len:,}. Lower --max-model-len, or give the cache more memory."
            )
        return blocks

    def _room_for_blocks(self, reserved: int) -> int:
        return max(self.cache_bytes(reserved) - self._state_bytes, 0)

    def _require(self, size: int, what: str, advice: str) -> None:
        if size > (free := self.free_bytes()):
            raise StartupError(
                f"{what} needs {_gigabytes(size)} of memory, but only {_gigabytes(free)} is free. {advice}"
            )
