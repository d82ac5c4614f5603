"""Decodes through expert layers of ERNIE-4.5-21B-A3B's shape, beside one dense product and a draft's rows."""

import statistics
import time
from collections.abc import Callable

import numpy as np

from fastdeploy_lite.host import usable_cores
from fastdeploy_lite.model_executor.ops.interface import Norm, Router, make_batch
from fastdeploy_lite.model_executor.ops.native import NativeOps
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets
from fastdeploy_lite.model_executor.self_check import random_bf16

WIDTH, INNER, EXPERTS, CHOSEN, SHARED, LAYERS = 2560, 1536, 64, 6, 2, 3
DRAFT_ROWS = 4


def main() -> None:
    device, rng = PaddleDevice(cpu_targets()[0]), np.random.default_rng(0)
    device.kernels.use_threads(usable_cores())
    ops, batch = NativeOps(device, DRAFT_ROWS, 1), make_batch(device, ([0], 0, [0]))
    draft = make_batch(device, ([0] * DRAFT_ROWS, 0, [0]))
    wide, narrow = random_bf16(rng, INNER, WIDTH, scale=0.02), random_bf16(rng, WIDTH, INNER, scale=0.02)
    norm, count = Norm(ops.vector(np.ones(WIDTH, np.float32)), 1e-5), EXPERTS + SHARED
    gates = ops.activation(rng.standard_normal((EXPERTS, WIDTH), np.float32))
    router = Router(gates, ops.vector(np.zeros(EXPERTS, np.float32)), CHOSEN, SHARED, normalize=True)
    layers = [
        (ops.gated_weight(*[wide] * 2 * count), ops.stacked_weight(*[narrow] * count)) for _ in range(LAYERS)
    ]
    dense = layers[0][0]
    sink = ops.activation(np.zeros((1, dense.outputs), np.float32))

    def token() -> object:
        return ops.activation(rng.standard_normal((DRAFT_ROWS, WIDTH), np.float32))

    def rate(weights: int, work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return 1.5 * weights / (time.perf_counter() - started) / 1e9

    active = LAYERS * (CHOSEN + SHARED) * 3 * WIDTH * INNER
    runs = [
        (
            rate(active, lambda: [ops.add_experts(batch, token(), norm, router, *layer) for layer in layers]),
            rate(dense.outputs * WIDTH, lambda: ops.add_projection(batch, sink, token(), dense)),
            rate(active, lambda: [ops.add_experts(draft, token(), norm, router, *layer) for layer in layers]),
        )
        for _ in range(100)
    ]
    sparse, limit, drafted = (statistics.median(rates) for rates in zip(*runs, strict=True))
    print(
        f"Active experts: {sparse:.1f} GB/s. One dense product: {limit:.1f} GB/s. Ratio: {sparse / limit:.2f}"
    )
    print(f"{DRAFT_ROWS} rows take {sparse / drafted:.1f} times as long as one.")


if __name__ == "__main__":
    main()
