"""A model's image encoder, behind a cache of its results."""

from collections import OrderedDict
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.checkpoint_json import Json
from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.ernie_encoder import ErnieEncoder
from fastdeploy_lite.model_executor.models.families import ModelConfig
from fastdeploy_lite.model_executor.models.idefics3_encoder import Idefics3Encoder
from fastdeploy_lite.model_executor.models.image_options import with_pixel_limits
from fastdeploy_lite.model_executor.models.qwen_encoder import QwenEncoder
from fastdeploy_lite.model_executor.models.vision_config import ErnieVision, Idefics3Vision
from fastdeploy_lite.model_executor.ops.interface import Ops
from fastdeploy_lite.request import Tile

CACHE_BYTES = 128 * 2**20


def _load_encoder(
    model: ModelConfig, checkpoint: Checkpoint, ops_for: Callable[[int], Ops], options: Json
) -> Idefics3Encoder | ErnieEncoder | QwenEncoder:
    vision = model.vision
    assert vision, "a text model has no encoder"
    if isinstance(vision, Idefics3Vision):
        return Idefics3Encoder(vision, model.hidden_size, checkpoint, ops_for)
    encoder = (
        ErnieEncoder(model, with_pixel_limits(vision, options), checkpoint, ops_for)
        if isinstance(vision, ErnieVision)
        else QwenEncoder(with_pixel_limits(vision, options), model.hidden_size, checkpoint, ops_for)
    )
    # The ops allocate for the largest image when first used, which must be before the cache is sized.
    side = vision.token_side
    encoder.encode(Tile(0, 1, b"", bytes(3 * side * side), (side, side)))
    return encoder


class ImageEncoder:
    def __init__(
        self,
        model: ModelConfig,
        checkpoint: Checkpoint,
        ops_for: Callable[[int], Ops],
        options: Json | None = None,
    ) -> None:
        """`ops_for` makes ops with room for so many rows. `options` are --mm-processor-kwargs."""
        self._encoder = _load_encoder(model, checkpoint, ops_for, options or {})
        self._encoded: OrderedDict[bytes, NDArray[np.float32]] = OrderedDict()
        self._bytes = 0

    def embeddings(self, tile: Tile) -> NDArray[np.float32]:
        """One for each of the tile's tokens. A prompt that differs before an image still finds it encoded."""
        if tile.digest not in self._encoded:
            self._encoded[tile.digest] = self._encoder.encode(tile)
            self._bytes += self._encoded[tile.digest].nbytes
        self._encoded.move_to_end(tile.digest)
        # The newest always stays: the next chunk of its prompt needs it.
        while self._bytes > CACHE_BYTES and len(self._encoded) > 1:
            self._bytes -= self._encoded.popitem(last=False)[1].nbytes
        return self._encoded[tile.digest]
