"""Where ERNIE-4.5-VL puts each token for its 3-D RoPE, and which tokens go to its vision experts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.vision_config import ErnieVision
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.interface import Axis
from fastdeploy_lite.request import Tile

Place = tuple[int, int, int, int]


def rope_axes(config: ErnieVision) -> NDArray[np.int32]:
    """The fast frequencies follow y and x in turn, and the slow ones time."""
    spatial, _, temporal = config.mrope_section
    return np.array([Axis.Y, Axis.X] * spatial + [Axis.TIME] * temporal, layout.INDEX)


def places_of(config: ErnieVision, tokens: Sequence[int], tiles: Sequence[Tile], start: int) -> list[Place]:
    """Text runs along the diagonal. An image spreads out from it, and text goes on after its longer side.

    `tokens` are those from `start` on.

    Modality follows from the token alone, so a block means the same whether it was prompted or generated.
    """
    end = start + len(tokens)
    points: list[tuple[int, int, int]] = []
    position, lag = start, 0  # how far the diagonal is behind the position

    def text_until(stop: int) -> list[tuple[int, int, int]]:
        return [(step, step, step) for step in range(position - lag, stop - lag)]

    for tile in tiles:
        if tile.start >= end:
            break
        rows, columns = config.token_grid(tile.size)
        corner = tile.start - lag
        points += text_until(tile.start)
        for index in range(max(position - tile.start, 0), min(end, tile.end) - tile.start):
            points.append((corner, corner + index // columns, corner + index % columns))
        position, lag = max(position, tile.end), lag + rows * columns - max(rows, columns)
    points += text_until(end)
    vision = (config.image_start_token_id, config.image_token_id, config.image_end_token_id)
    return [(*point, token in vision) for point, token in zip(points, tokens, strict=True)]
