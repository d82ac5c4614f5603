"""Where each token stands for a RoPE of three axes, and which tokens go to vision experts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastdeploy_lite.model_executor.models.vision_config import ErnieVision, Placed
from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.interface import Axis
from fastdeploy_lite.request import Tile

Place = tuple[int, int, int, int]


def rope_axes(config: Placed) -> NDArray[np.int32]:
    """The fast frequencies take turns: ERNIE's at y and x, Qwen's at all three. The rest follow time."""
    axes = np.full(sum(config.mrope_section), Axis.TIME, layout.INDEX)
    if isinstance(config, ErnieVision):
        y, x, _ = config.mrope_section
        axes[0::2][:y], axes[1::2][:x] = Axis.Y, Axis.X
    else:
        _, y, x = config.mrope_section
        axes[1::3][:y], axes[2::3][:x] = Axis.Y, Axis.X
    return axes


def places_of(config: Placed, tokens: Sequence[int], tiles: Sequence[Tile], start: int) -> list[Place]:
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
    vision = config.expert_tokens
    return [(*point, token in vision) for point, token in zip(points, tokens, strict=True)]
