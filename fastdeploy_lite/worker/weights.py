"""Loads a checkpoint's decoder, its image encoder, and whichever model drafts for it."""

from hashlib import sha256
from pathlib import Path
from threading import Thread

from msgspec import msgpack
from tqdm import tqdm

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.decoder import Decoder, Model
from fastdeploy_lite.model_executor.models.families import read_model_config
from fastdeploy_lite.model_executor.models.image_encoder import ImageEncoder
from fastdeploy_lite.model_executor.models.layers import CacheSize
from fastdeploy_lite.model_executor.models.mtp import MtpHead, has_mtp_head
from fastdeploy_lite.model_executor.ops.device import Device
from fastdeploy_lite.model_executor.ops.interface import Cache
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.worker.background_load import load_in_background
from fastdeploy_lite.worker.memory_plan import MemoryPlan, quantized_bytes

BITS = {None: 16, "wint8": 8, "wint4": 4}
DRAFT_BITS = 4


class Weights:
    def __init__(
        self, device: Device, config: Config, folder: Path, memory: MemoryPlan, max_picks: int
    ) -> None:
        self._device, self._config, self._max_picks = device, config, max_picks
        self.model = model = read_model_config(folder)
        if (config.max_model_len or 0) > model.max_position_embeddings:
            raise StartupError(
                f"--max-model-len is {config.max_model_len:,}, but the model's limit is "
                f"{model.max_position_embeddings:,}."
            )
        self._checkpoint = checkpoint = Checkpoint(folder)
        self._bits = BITS[config.quantization]
        speculation = config.speculative_config
        self.pending = 1 + (speculation.num_speculative_tokens if config.speculates else 0)
        has_head = has_mtp_head(model, checkpoint)
        if speculation.method == "mtp" and not has_head:
            raise StartupError('--speculative-config asks for "mtp", but the checkpoint has no MTP head.')
        drafts_by_head = has_head and config.speculates and speculation.method in ("auto", "mtp")
        memory.check_weights(checkpoint.bytes, self._bits)
        ops = NativeOps(device, config.max_num_batched_tokens, max_picks, self._bits)
        with tqdm(
            desc="Loading", total=checkpoint.bytes, unit="B", unit_scale=True, delay=1, mininterval=0.5
        ) as bar:
            checkpoint.on_read = bar.update
            self.decoder = Decoder(model, checkpoint, ops, config.block_size, self.pending)
            self.mtp = None
            # Blocks that go from node to node must be alike, whichever node drafts.
            if drafts_by_head or (has_head and config.splitwise_role != "mixed"):
                head_ops = NativeOps(device, 1, 1, DRAFT_BITS) if drafts_by_head else None
                self.mtp = MtpHead(self.decoder, checkpoint, head_ops)
            if model.vision:
                self.encoder = ImageEncoder(
                    model, checkpoint, lambda rows: NativeOps(device, rows, 1), config.mm_processor_kwargs
                )
        self.draft: Model | None = self.mtp if drafts_by_head else None
        self.draft_loader: Thread | None = None

    @property
    def draft_bytes(self) -> int:
        """Of the 4-bit copy, or 0 if an MTP head drafts, or the copy would be no smaller than the model."""
        is_of_use = self._bits > DRAFT_BITS and not self.draft
        return quantized_bytes(self._checkpoint.bytes, DRAFT_BITS) if is_of_use else 0

    @property
    def block_bytes(self) -> int:
        return self.decoder.block_bytes + (self.mtp.block_bytes if self.mtp else 0)

    def new_caches(self, size: CacheSize) -> list[Cache]:
        return self.decoder.new_caches(size) + (self.mtp.new_caches(size) if self.mtp else [])

    def cache_kind(self, layout: str) -> bytes:
        """Equal only where blocks mean the same. It reads from every tensor."""
        kind = (layout, self._config.block_size, self._bits, self.model, self._checkpoint.fingerprint())
        return sha256(msgpack.encode(kind)).digest()

    def load_draft(self, *, aside: bool) -> None:
        ops = NativeOps(self._device, self._max_picks, self._max_picks, DRAFT_BITS, in_background=aside)

        def load() -> None:
            block_size = self._config.block_size
            self.draft = Decoder(
                self.model, self._checkpoint, ops, block_size, self.pending, drafts_for=self.decoder
            )

        if aside:
            self.draft_loader = load_in_background(self._checkpoint, load)
        else:
            load()
