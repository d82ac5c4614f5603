"""Replays a step whose shape has been seen before, without calling its ops one by one."""

from collections.abc import Callable, Hashable

from fastdeploy_lite.model_executor.ops.device import Device


class Graphs:
    def __init__(self, device: Device) -> None:
        self._kernels = device.kernels
        self._graphs: dict[Hashable, int | None] = {}

    def run(self, shape: Hashable, step: Callable[[], object]) -> None:
        """`step` must call the same ops on the same buffers whenever `shape` is the same."""
        if shape not in self._graphs:
            step()  # the first run allocates, which a capture may not
            self._graphs[shape] = None
            return
        if self._graphs[shape] is None:
            self._kernels.begin_capture()
            try:
                step()
            finally:
                graph = self._kernels.end_capture()
            self._graphs[shape] = graph
        self._kernels.replay(self._graphs[shape])
