"""ERNIE-4.5-VL's image encoder: a transformer with 2-D RoPE over an image of any shape, and a resampler."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.loader import Checkpoint
from fastdeploy_lite.model_executor.models.families import ModelConfig
from fastdeploy_lite.model_executor.models.grid_transformer import NAMES, GridTransformer
from fastdeploy_lite.model_executor.models.vision import LayerNorm, Linear, one_sequence
from fastdeploy_lite.model_executor.models.vision_config import ErnieVision
from fastdeploy_lite.model_executor.models.weights import Tensors
from fastdeploy_lite.model_executor.ops.interface import Activation, Gelu, Ops
from fastdeploy_lite.request import Tile

TOWERS = ("vision_model", "model.vision_model", "ernie.vision_model", "model.vision_tower")
RESAMPLERS = ("model.resampler_model", "ernie.resampler_model", "resampler_model")


class Resampler:
    """From each token's joined patches to its embedding: an MLP over space, and one over two frames."""

    def __init__(self, model: ModelConfig, config: ErnieVision, tensors: Tensors, ops: Ops) -> None:
        self._ops, self._epsilon = ops, model.rms_norm_eps
        width = config.hidden_size * config.scale_factor**2
        first, second, norm = (
            ("0", "2", "3") if "spatial_linear.0.weight" in tensors else ("fc1", "fc2", "ln")
        )
        self._space = Linear.load(ops, tensors, width, width, f"spatial_linear.{first}")
        # A still image is both frames. The halves stay apart, since their sum would be rounded.
        frames = tensors.linear(f"temporal_linear.{first}", width, 2 * width)
        self._first_frame, last_frame = (ops.weight(half.copy()) for half in np.split(frames, 2, axis=1))
        self._last_frame = Linear(
            last_frame, ops.vector(tensors.vector(f"temporal_linear.{first}.bias", width))
        )
        self._after_space, self._after_time = (
            (
                Linear.load(ops, tensors, width, width, f"{mlp}.{second}"),
                LayerNorm.load(ops, tensors, f"{mlp}.{norm}", width, config.layer_norm_eps),
            )
            for mlp in ("spatial_linear", "temporal_linear")
        )
        self._output = Linear.load(ops, tensors, model.hidden_size, width, "mlp")
        self._scale = tensors.vector("after_norm.weight", model.hidden_size)

    def forward(self, merged: Activation, tokens: int) -> NDArray[np.float32]:
        ops, batch = self._ops, one_sequence(self._ops, tokens)

        def finish(inner: Activation, linear: Linear, norm: LayerNorm) -> Activation:
            return ops.layer_norm(batch, linear.apply(ops, batch, inner), *norm)

        frame = finish(self._space.apply(ops, batch, merged, Gelu.ERF), *self._after_space)
        inner = self._last_frame.add(
            ops, batch, ops.project(batch, frame, self._first_frame), frame, Gelu.ERF
        )
        values = ops.read(self._output.apply(ops, batch, finish(inner, *self._after_time)), tokens)
        # Embeddings are cached on the host, so their last norm needs no kernel.
        values *= self._scale / np.sqrt(np.square(values).mean(1, keepdims=True) + self._epsilon)
        return values


class ErnieEncoder:
    def __init__(
        self, model: ModelConfig, config: ErnieVision, checkpoint: Checkpoint, ops_for: Callable[[int], Ops]
    ) -> None:
        tower = Tensors.find(checkpoint, TOWERS, "ln.weight")
        patches = tower.linear("patch_embed.proj", config.hidden_size, 3 * config.patch_size**2)
        self._transformer = GridTransformer(config, ops_for, tower, NAMES, Gelu.QUICK, patches)
        resampler = Tensors.find(checkpoint, RESAMPLERS, "after_norm.weight")
        self._resampler = Resampler(model, config, resampler, ops_for(config.most_tokens))

    def encode(self, tile: Tile) -> NDArray[np.float32]:
        return self._resampler.forward(self._transformer.forward(tile), tile.end - tile.start)
