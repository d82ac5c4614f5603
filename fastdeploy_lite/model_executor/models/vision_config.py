"""The shapes of the image encoders, and where each family's files keep them."""

from typing import Literal

import msgspec

from fastdeploy_lite.config import Positive
from fastdeploy_lite.model_executor.checkpoint_json import Json, without_nulls


class Vision(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    image_token_id: int
    scale_factor: Positive  # a square of this many patches a side becomes one token
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    hidden_size: Positive
    intermediate_size: Positive
    num_hidden_layers: Positive
    num_attention_heads: Positive
    patch_size: Positive
    layer_norm_eps: float

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads


class Idefics3Vision(Vision, frozen=True, kw_only=True):
    image_size: Positive = 224
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tile_tokens(self) -> int:
        return self.patches // self.scale_factor**2


class ErnieVision(Vision, frozen=True, kw_only=True):
    min_pixels: Positive
    max_pixels: Positive
    image_start_token_id: int = 101304
    image_end_token_id: int = 101305
    rope_theta: float = 10_000
    # How many of the decoder's frequencies follow y, x and time.
    mrope_section: tuple[Positive, Positive, Positive] = (22, 22, 20)
    hidden_act: Literal["quick_gelu"] = "quick_gelu"
    temporal_merge_size: Literal[2] = 2
    rope_3d: bool = True

    def __post_init__(self) -> None:
        if not self.rope_3d:
            raise ValueError("an ERNIE-VL without rope_3d is not implemented")
        if not self.min_pixels <= self.max_pixels >= self.token_side**2:
            raise ValueError("max_pixels is less than min_pixels, or than one token's pixels")

    @property
    def token_side(self) -> int:
        return self.patch_size * self.scale_factor

    @property
    def most_tokens(self) -> int:
        """Of one image."""
        return self.max_pixels // self.token_side**2

    def token_grid(self, size: tuple[int, int] | None) -> tuple[int, int]:
        """The rows and columns of tokens that a tile of this size becomes."""
        assert size, "ERNIE's tiles have a size"
        return size[0] // self.token_side, size[1] // self.token_side


Placed = ErnieVision


def _picked(entries: Json, *same: str, **renamed: str) -> Json:
    names = dict(zip(same, same, strict=True)) | renamed
    return without_nulls({ours: entries.get(theirs) for ours, theirs in names.items()})


_IDEFICS3 = {
    "type": Idefics3Vision.__name__,
    "scale_factor": 2,
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
}


def flatten_idefics3(given: Json, processor: Json) -> Json:
    """Returns the decoder's options, with the encoder's under "vision"."""
    vision = (
        _IDEFICS3
        | _picked(given, "image_token_id", "scale_factor")
        | _picked(processor, "image_mean", "image_std")
        | without_nulls(given["vision_config"])
    )
    return without_nulls(given["text_config"]) | {"vision": vision}


_ERNIE = {
    "type": ErnieVision.__name__,
    "image_token_id": 100295,
    "scale_factor": 2,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "hidden_size": 1280,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
    "min_pixels": 4 * 28 * 28,
    "max_pixels": 6177 * 28 * 28,
}


def flatten_ernie(given: Json, processor: Json) -> Json:
    """Baidu's config.json has the decoder's options at the top, and transformers' under "text_config"."""
    tower = without_nulls(given["vision_config"])
    if "text_config" in given:
        text = without_nulls(given["text_config"]) | _picked(given, "tie_word_embeddings")
    else:
        text = {"moe_num_shared_experts": 0} | given
    size = processor.get("size") or {}
    vision = (
        _ERNIE
        | _picked(given, image_token_id="im_patch_id", temporal_merge_size="temporal_conv_size")
        | _picked(given, "image_token_id", "image_start_token_id", "image_end_token_id", "rope_3d")
        | _picked(text.get("rope_parameters") or text.get("rope_scaling") or {}, "mrope_section")
        | _picked(size, min_pixels="shortest_edge", max_pixels="longest_edge")
        | _picked(size | processor, "min_pixels", "max_pixels", "image_mean", "image_std")
        | _picked(tower.get("rope_parameters", {}), "rope_theta")
        | _picked(
            tower, "hidden_size", "intermediate_size", "patch_size", "hidden_act", "temporal_merge_size"
        )
        | _picked(
            tower,
            num_hidden_layers="depth",
            num_attention_heads="num_heads",
            scale_factor="spatial_merge_size",
            layer_norm_eps="rms_norm_eps",
        )
    )
    vision.setdefault("intermediate_size", int(vision["hidden_size"] * tower.get("mlp_ratio", 4)))
    return text | {"vision": vision}
