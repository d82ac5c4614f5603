"""Cuts a conversation's images into the square tiles that Idefics3 models read."""

from hashlib import sha256
from pathlib import Path

import transformers

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import RequestError, startup_step
from fastdeploy_lite.input.media import load_image
from fastdeploy_lite.model_executor.models.families import Vision
from fastdeploy_lite.request import Tile

IMAGE, EDGE, WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


class ImageTiler:
    def __init__(self, folder: Path, vision: Vision, config: Config) -> None:
        self._vision = vision
        self._config = config
        with startup_step(f"Cannot load the image processor in {folder}"):
            # The engine scales the pixels, so that they travel as bytes.
            self._processor = transformers.Idefics3ImageProcessorPil.from_pretrained(
                folder, do_rescale=False, do_normalize=False, do_pad=False
            )

    def expand(self, text: str, urls: list[str]) -> tuple[str, list[bytes]]:
        """Returns the text with each image's tiles spelled out, and each tile's [channel][y][x] pixels."""
        if len(urls) > (limit := self._config.limit_mm_per_prompt.image):
            raise RequestError(
                f"There are {len(urls)} images, but --limit-mm-per-prompt allows {limit}.", "messages"
            )
        pieces = text.split(IMAGE)
        pixels: list[bytes] = []
        if len(pieces) != len(urls) + 1:
            raise RequestError(
                f"There are {len(urls)} images, but the prompt has {IMAGE} {len(pieces) - 1} times.",
                "messages",
            )
        for index, url in enumerate(urls):
            cut = self._processor(
                [[load_image(url, self._config.allowed_media_domains)]], return_row_col_info=True
            )
            pieces[index] += self._spelling(cut["rows"][0][0], cut["cols"][0][0])
            pixels += (tile.astype("uint8").tobytes() for tile in cut["pixel_values"][0])
        return "".join(pieces), pixels

    def locate(self, prompt: list[int], pixels: list[bytes]) -> list[Tile]:
        size = self._vision.tile_tokens
        starts = [position for position, token in enumerate(prompt) if token == self._vision.image_token_id][
            ::size
        ]
        return [
            Tile(start, start + size, sha256(tile).digest(), tile)
            for start, tile in zip(starts, pixels, strict=True)
        ]

    def _spelling(self, rows: int, columns: int) -> str:
        tile = IMAGE * self._vision.tile_tokens
        lines = [
            "".join(f"{EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{EDGE}{WHOLE}{tile}{EDGE}"
