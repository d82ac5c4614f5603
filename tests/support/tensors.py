import numpy as np

from fastdeploy_lite.model_executor.ops import layout
from fastdeploy_lite.model_executor.ops.device import Records
from fastdeploy_lite.model_executor.ops.interface import Batch


def random_bf16(rng, *shape, scale=1.0):
    values = (rng.standard_normal(shape) * scale).astype(np.float32)
    return (values.view(np.uint32) >> 16).astype(np.uint16)


def upload(device, values):
    return Records.of(device, np.ascontiguousarray(values, np.float32)).buffer


def download(device, buffer, rows):
    values = np.empty((rows, buffer.shape[1] // 4), np.float32)
    device.kernels.download(buffer, values)
    return values


def make_batch(device, *sequences):
    """Each sequence is (tokens, first position, blocks)."""
    rows, blocks = [], []
    for tokens, start, own in sequences:
        rows += [(token, start + i, len(blocks)) for i, token in enumerate(tokens)]
        blocks += list(own)
    return Batch(
        Records.of(device, np.array(rows, layout.ROW)), Records.of(device, np.array(blocks, layout.INDEX))
    )


def make_picks(device, picks):
    return Records.of(device, np.array(picks, layout.PICK))


def relative_error(actual, expected):
    """Of the worst row."""
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
