"""Reads --mm-processor-kwargs: the front cuts images by it, and the engine sizes its encoder."""

from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct, convert
from msgspec.structs import replace

from fastdeploy_lite.config import Positive
from fastdeploy_lite.errors import StartupError, startup_step
from fastdeploy_lite.model_executor.checkpoint_json import Json
from fastdeploy_lite.model_executor.models.vision_config import Placed


class Idefics3Options(Struct, forbid_unknown_fields=True, omit_defaults=True):
    size: dict[Literal["longest_edge"], Annotated[int, Meta(ge=1, le=4096)]] | None = None
    do_image_splitting: bool | None = None


class PixelOptions(Struct, forbid_unknown_fields=True):
    min_pixels: Positive | None = None
    max_pixels: Positive | None = None


Options = TypeVar("Options", Idefics3Options, PixelOptions)
AnyPlaced = TypeVar("AnyPlaced", bound=Placed)


def read_options(given: Json, kind: type[Options]) -> Options:
    """FastDeploy's names begin with image_ or video_, and no request may have a video."""
    own = {name.removeprefix("image_"): given[name] for name in given if not name.startswith("video_")}
    with startup_step(f"--mm-processor-kwargs takes {' and '.join(kind.__struct_fields__)} for this model"):
        return convert(own, kind)


def with_pixel_limits(vision: AnyPlaced, given: Json) -> AnyPlaced:
    options, token = read_options(given, PixelOptions), vision.token_side**2
    usual = token * vision.MOST_TOKENS_BY_DEFAULT if vision.MOST_TOKENS_BY_DEFAULT else vision.max_pixels
    most = options.max_pixels or min(usual, vision.max_pixels)
    least = options.min_pixels or min(vision.min_pixels, most)
    if not max(least, token) <= most <= vision.max_pixels:
        raise StartupError(
            f"--mm-processor-kwargs: max_pixels must be from {max(least, token):,} to "
            f"{vision.max_pixels:,}, and min_pixels no more."
        )
    return replace(vision, min_pixels=least, max_pixels=most)
