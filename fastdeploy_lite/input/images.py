"""Cuts a conversation's images into the tiles that a model's encoder reads."""

import logging
from abc import ABC, abstractmethod
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

import transformers
from msgspec import to_builtins
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL.Image import Image

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, StartupError, startup_step
from fastdeploy_lite.input.media import load_image
from fastdeploy_lite.input.tokenizer import Tokenizer
from fastdeploy_lite.model_executor.models.image_options import (
    Idefics3Options,
    read_options,
    with_pixel_limits,
)
from fastdeploy_lite.model_executor.models.vision_config import (
    AnyVision,
    ErnieVision,
    Idefics3Vision,
    Placed,
    Vision,
)
from fastdeploy_lite.request import Tile

logger = logging.getLogger(__name__)

# The engine scales the pixels, so that they travel as bytes.
UNSCALED = {"do_rescale": False, "do_normalize": False}


def _tile(tokens: int, values: NDArray[Any], size: tuple[int, int] | None = None) -> Tile:
    """The size is in the digest, because the same bytes can make a wide image or a tall one."""
    pixels = values.astype("uint8").tobytes()
    return Tile(0, tokens, sha256(repr(size).encode() + pixels).digest(), pixels, size)


class ImageTiler(ABC):
    IMAGE: ClassVar[str]  # a template writes it once for an image; a prompt has it for each of its tokens

    def __init__(self, vision: Vision, config: Config, tokenizer: Tokenizer) -> None:
        self._image_id = vision.image_token_id
        self._config = config
        if (found := tokenizer.token_id(self.IMAGE)) != self._image_id:
            raise StartupError(
                f"config.json gives {self.IMAGE} the id {self._image_id}, but the tokenizer gives it {found}."
            )

    def expand(self, text: str, urls: list[str]) -> tuple[str, list[Tile]]:
        """Returns the text with each image's tiles spelled out, and the tiles, which `locate` then places."""
        if len(urls) > (limit := self._config.limit_mm_per_prompt.image):
            raise RequestError(
                f"There are {len(urls)} images, but --limit-mm-per-prompt allows {limit}.", "messages"
            )
        pieces = text.split(self.IMAGE)
        tiles: list[Tile] = []
        if len(pieces) != len(urls) + 1:
            raise RequestError(
                f"There are {len(urls)} images, but the prompt has {self.IMAGE} {len(pieces) - 1} times.",
                "messages",
            )
        for index, url in enumerate(urls):
            spelling, own = self._cut(load_image(url, self._config.allowed_media_domains))
            pieces[index] += spelling
            tiles += own
        return "".join(pieces), tiles

    def locate(self, prompt: list[int], tiles: list[Tile]) -> list[Tile]:
        placed, end = [], 0
        for tile in tiles:
            start = prompt.index(self._image_id, end)
            end = start + tile.end - tile.start
            placed.append(replace(tile, start=start, end=end))
        return placed

    @abstractmethod
    def _cut(self, image: Image) -> tuple[str, list[Tile]]:
        """The text that stands for the image, and its tiles."""


class Idefics3Tiler(ImageTiler):
    """Squares of one size, and then the whole image shrunk to one. Pixels are [channel][y][x]."""

    IMAGE, EDGE, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"

    def __init__(self, vision: Idefics3Vision, config: Config, tokenizer: Tokenizer, folder: Path) -> None:
        super().__init__(vision, config, tokenizer)
        self._tokens = vision.tile_tokens
        options = to_builtins(read_options(config.mm_processor_kwargs, Idefics3Options))
        with startup_step(f"Cannot load the image processor in {folder}"):
            self._processor = transformers.Idefics3ImageProcessorPil.from_pretrained(
                folder, do_pad=False, **UNSCALED, **options
            )

    def _cut(self, image: Image) -> tuple[str, list[Tile]]:
        cut = self._processor([[image]], return_row_col_info=True)
        tiles = [_tile(self._tokens, square) for square in cut["pixel_values"][0]]
        return self._spelling(cut["rows"][0][0], cut["cols"][0][0]), tiles

    def _spelling(self, rows: int, columns: int) -> str:
        tile, edge = self.IMAGE * self._tokens, self.EDGE
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{edge}{self.WHOLE}{tile}{edge}"


class GridTiler(ImageTiler):
    """One tile an image, in about its own shape."""

    MAX_ASPECT = 200

    def __init__(self, vision: Placed, config: Config, tokenizer: Tokenizer) -> None:
        super().__init__(vision, config, tokenizer)
        self._vision = limited = with_pixel_limits(vision, config.mm_processor_kwargs)
        if limited.max_pixels < vision.max_pixels:
            logger.info(
                "Images are shrunk to %s pixels; max_pixels in --mm-processor-kwargs may be up to %s",
                f"{limited.max_pixels:,}",
                f"{vision.max_pixels:,}",
            )
        self._processor = transformers.Qwen2VLImageProcessorPil(
            size={"shortest_edge": limited.min_pixels, "longest_edge": limited.max_pixels},
            patch_size=vision.patch_size,
            merge_size=vision.scale_factor,
            temporal_patch_size=1,  # the encoder repeats the frame
            **UNSCALED,
        )

    def _cut(self, image: Image) -> tuple[str, list[Tile]]:
        if max(image.size) > self.MAX_ASPECT * min(image.size):
            raise self._too_thin(image)
        cut, vision = self._processor([image]), self._vision
        height, width = (int(patches) * vision.patch_size for patches in cut["image_grid_thw"][0][1:])
        tokens = height * width // vision.token_side**2
        if tokens > vision.most_tokens:  # its short side was rounded up to a whole token
            raise self._too_thin(image)
        return self.IMAGE * tokens, [_tile(tokens, cut["pixel_values"], (height, width))]

    @staticmethod
    def _too_thin(image: Image) -> RequestError:
        return RequestError(
            f"An image of {image.width} x {image.height} is too long and thin. Crop or pad it.",
            "messages",
        )


class QwenTiler(GridTiler):
    IMAGE = "<|image_pad|>"


class ErnieTiler(GridTiler):
    IMAGE = "<|IMAGE_PLACEHOLDER|>"
    # Baidu's templates write a placeholder that is no token. Between the two tokens, no user can forge it.
    FRAME, UNTOKENIZED = "<|IMAGE_START|>{}<|IMAGE_END|>", "<|image@placeholder|>"

    def expand(self, text: str, urls: list[str]) -> tuple[str, list[Tile]]:
        text = text.replace(self.FRAME.format(self.UNTOKENIZED), self.FRAME.format(self.IMAGE))
        return super().expand(text, urls)


def tiler_for(vision: AnyVision, config: Config, tokenizer: Tokenizer, folder: Path) -> ImageTiler:
    if isinstance(vision, Idefics3Vision):
        return Idefics3Tiler(vision, config, tokenizer, folder)
    return (ErnieTiler if isinstance(vision, ErnieVision) else QwenTiler)(vision, config, tokenizer)
