"""Chooses the device, and starts its runner on Paddle."""

import logging
from pathlib import Path

from fastdeploy_lite.config import Config
from fastdeploy_lite.errors import StartupError
from fastdeploy_lite.model_executor.ops.device import GPU_TARGET
from fastdeploy_lite.model_executor.ops.paddle_device import PaddleDevice, cpu_targets, load_targets, on_cpu
from fastdeploy_lite.model_executor.ops.reference import ReferenceOps
from fastdeploy_lite.model_executor.self_check import check_kernels
from fastdeploy_lite.request import Vocabulary
from fastdeploy_lite.worker.cpu_model_runner import CPUModelRunner
from fastdeploy_lite.worker.gpu_model_runner import GPUModelRunner
from fastdeploy_lite.worker.model_runner import ModelRunner

logger = logging.getLogger(__name__)

NO_GPU = "No GPU can be used: that needs the GPU install (docs/gpu.md), a driver, and Ampere or later."


def start_runner(config: Config, folder: Path, vocabulary: Vocabulary) -> ModelRunner:
    if config.device != "cpu" and GPU_TARGET in load_targets():
        device = PaddleDevice(GPU_TARGET)
        with on_cpu():
            check_kernels(device, ReferenceOps(PaddleDevice(cpu_targets()[0])))
        logger.info("Running on the GPU, whose kernels match the reference")
        return GPUModelRunner(device, config, folder, vocabulary)
    if config.device == "gpu":
        raise StartupError(NO_GPU)
    if config.device == "auto" and Path("/dev/nvidiactl").exists():
        logger.warning(NO_GPU)
    return CPUModelRunner(PaddleDevice(config.cpu_target or cpu_targets()[0]), config, folder, vocabulary)
