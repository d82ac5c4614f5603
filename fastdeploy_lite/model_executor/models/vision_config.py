"""The shapes of the image encoders, and where each family's files keep them."""

import math
from pathlib import Path
from typing import ClassVar, Literal

import msgspec

from fastdeploy_lite.config import Positive
from fastdeploy_lite.model_executor.checkpoint_json import Json, read_json, without_nulls
from fastdeploy_lite.model_executor.loader import may_have_tensors

HEAD_UNIT = 16  # the ops take heads whose size is a multiple of it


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

    @property
    def padded_head_dim(self) -> int:
        """What the ops are given."""
        return self.head_dim


class Idefics3Vision(Vision, frozen=True, kw_only=True):
    image_size: Positive = 224
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def tile_tokens(self) -> int:
        return self.patches // self.scale_factor**2


class Placed(Vision, frozen=True, kw_only=True):
    """An image keeps about its own shape, and both the encoder's RoPE and the decoder's follow its grid."""

    # What max_pixels comes to unless the user names one. An image is encoded whole, while all else waits.
    MOST_TOKENS_BY_DEFAULT: ClassVar[int | None] = None

    min_pixels: Positive
    max_pixels: Positive
    mrope_section: tuple[Positive, Positive, Positive]  # how many of the decoder's frequencies each axis has
    rope_theta: float = 10_000

    def __post_init__(self) -> None:
        if not self.min_pixels <= self.max_pixels >= self.token_side**2:
            raise ValueError("max_pixels is less than min_pixels, or than one token's pixels")
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("the image encoder's head size is not a multiple of 4")

    def check_section(self, rotary_dim: int) -> None:
        if 2 * sum(self.mrope_section) != rotary_dim:
            raise ValueError(
                f"mrope_section is {list(self.mrope_section)}, but must add up to half of the {rotary_dim} "
                "dimensions that RoPE turns"
            )

    @property
    def padded_head_dim(self) -> int:
        return self.head_dim + -self.head_dim % HEAD_UNIT

    @property
    def expert_tokens(self) -> tuple[int, ...]:
        """Those that go to vision experts."""
        return ()

    @property
    def token_side(self) -> int:
        return self.patch_size * self.scale_factor

    @property
    def most_tokens(self) -> int:
        """Of one image."""
        return self.max_pixels // self.token_side**2

    def token_grid(self, size: tuple[int, int] | None) -> tuple[int, int]:
        """The rows and columns of tokens that a tile of this size becomes."""
        assert size, "these tiles have a size"
        return size[0] // self.token_side, size[1] // self.token_side


class ErnieVision(Placed, frozen=True, kw_only=True):
    image_start_token_id: int = 101304
    image_end_token_id: int = 101305
    mrope_section: tuple[Positive, Positive, Positive] = (22, 22, 20)  # y, x and time
    hidden_act: Literal["quick_gelu"] = "quick_gelu"
    temporal_merge_size: Literal[2] = 2
    rope_3d: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rope_3d:
            raise ValueError("an ERNIE-VL without rope_3d is not implemented")
        if self.mrope_section[0] != self.mrope_section[1]:
            raise ValueError("the first two parts of mrope_section must be equal")

    @property
    def expert_tokens(self) -> tuple[int, ...]:
        return self.image_start_token_id, self.image_token_id, self.image_end_token_id


class QwenVision(Placed, frozen=True, kw_only=True):
    MOST_TOKENS_BY_DEFAULT = 1024  # the checkpoints allow 16,384

    mrope_section: tuple[Positive, Positive, Positive] = (11, 11, 10)  # time, y and x
    temporal_patch_size: Positive = 2
    num_position_embeddings: Positive = 2304  # a square of them, which is stretched over the image
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    in_channels: Literal[3] = 3
    deepstack_visual_indexes: list[int] = []

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepstack_visual_indexes:
            raise ValueError("deepstack_visual_indexes is not empty, which is not implemented")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings is not a square")


AnyVision = Idefics3Vision | ErnieVision | QwenVision


def _read_image_processor(folder: Path) -> Json:
    """transformers 5 moved these options into the file of the whole processor."""
    own, whole = folder / "preprocessor_config.json", folder / "processor_config.json"
    if own.exists() or not whole.exists():
        return read_json(own)
    return without_nulls(read_json(whole)["image_processor"])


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


def flatten_idefics3(given: Json, folder: Path) -> Json:
    """Returns the decoder's options, with the encoder's under "vision"."""
    vision = (
        _IDEFICS3
        | _picked(given, "image_token_id", "scale_factor")
        | _picked(_read_image_processor(folder), "image_mean", "image_std")
        | without_nulls(given["vision_config"])
    )
    return without_nulls(given["text_config"]) | {"vision": vision}


def _placed(text: Json, tower: Json, processor: Json) -> Json:
    size = processor.get("size") or {}
    return (
        _picked(text.get("rope_parameters") or text.get("rope_scaling") or {}, "mrope_section")
        | _picked(size, min_pixels="shortest_edge", max_pixels="longest_edge")
        | _picked(size | processor, "min_pixels", "max_pixels", "image_mean", "image_std")
        | _picked(tower.get("rope_parameters", {}), "rope_theta")
        | _picked(tower, "hidden_size", "intermediate_size", "patch_size", "hidden_act")
        | _picked(
            tower,
            num_hidden_layers="depth",
            num_attention_heads="num_heads",
            scale_factor="spatial_merge_size",
        )
    )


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


def flatten_ernie(given: Json, folder: Path) -> Json:
    """Baidu's config.json has the decoder's options at the top, and transformers' under "text_config"."""
    tower = without_nulls(given["vision_config"])
    if "text_config" in given:
        text = without_nulls(given["text_config"]) | _picked(given, "tie_word_embeddings")
    else:
        text = {"moe_num_shared_experts": 0} | given
    vision = (
        _ERNIE
        | _picked(given, image_token_id="im_patch_id", temporal_merge_size="temporal_conv_size")
        | _picked(given, "image_token_id", "image_start_token_id", "image_end_token_id", "rope_3d")
        | _placed(text, tower, _read_image_processor(folder))
        | _picked(tower, "temporal_merge_size", layer_norm_eps="rms_norm_eps")
    )
    vision.setdefault("intermediate_size", int(vision["hidden_size"] * tower.get("mlp_ratio", 4)))
    return text | {"vision": vision}


_QWEN = {
    "type": QwenVision.__name__,
    "image_token_id": 248056,
    "scale_factor": 2,
    "image_mean": (0.5, 0.5, 0.5),
    "image_std": (0.5, 0.5, 0.5),
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "min_pixels": 2**16,
    "max_pixels": 2**24,
}


def flatten_qwen(given: Json, folder: Path) -> Json:
    """A checkpoint that was tuned on text often lacks the processor's file, or the encoder itself."""
    text = without_nulls(given["text_config"]) | _picked(given, "tie_word_embeddings")
    if "vision_config" not in given or not may_have_tensors(folder, "visual."):
        return text
    tower = without_nulls(given["vision_config"])
    has_processor = any((folder / f"{name}_config.json").exists() for name in ("preprocessor", "processor"))
    vision = (
        _QWEN
        | _picked(given, "image_token_id")
        | _placed(text, tower, _read_image_processor(folder) if has_processor else {})
        | _picked(
            tower, "temporal_patch_size", "num_position_embeddings", "in_channels", "deepstack_visual_indexes"
        )
    )
    return text | {"vision": vision}
