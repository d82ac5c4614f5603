"""The custom ops on Paddle's memory."""

import warnings
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.ops.device import GPU_TARGET, Buffer

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "No ccache found")
    import paddle

LIBRARY = f"{__package__}.fastdeploy_ops"


@cache
def load_targets() -> dict[str, dict[str, Any]]:
    """The kernels of each target that this machine can run, fastest first."""
    spec = find_spec(LIBRARY)
    if spec is None:
        raise StartupError("The custom ops are not built. Start with scripts/serve.sh, or `pip install .`")
    paddle.utils.cpp_extension.load_op_meta_info_and_register_op(spec.origin)
    targets: dict[str, dict[str, Any]] = import_module(LIBRARY).targets
    return targets


def _post_process_normal(count: int, *tensors: Buffer) -> None:
    paddle._C_ops._run_custom_op("post_process_normal", *tensors, count)


def cpu_targets() -> list[str]:
    return [target for target in load_targets() if target != GPU_TARGET]


def on_cpu() -> AbstractContextManager[object]:
    """Plain Paddle code runs on the GPU by default, whose libraries take seconds to start."""
    guard: AbstractContextManager[object] = paddle.device.device_guard("cpu")
    return guard


class PaddleDevice:
    def __init__(self, target: str) -> None:
        targets = load_targets()
        if target not in targets:
            raise StartupError(f"This machine cannot run the {target} kernels, only {', '.join(targets)}.")
        self.target = target
        self._place = "gpu" if target == GPU_TARGET else "cpu"
        self.kernels: Any = SimpleNamespace(**targets[target])
        self.kernels.post_process_normal = _post_process_normal

    def empty(self, rows: int, row_bytes: int) -> Buffer:
        return paddle.empty([rows, row_bytes], "uint8", device=self._place)
