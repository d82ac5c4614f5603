"""Builds the custom ops. The package's metadata is in pyproject.toml."""

from pathlib import Path
from shutil import rmtree

import paddle
from paddle.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension
from setuptools import setup
from setuptools.command.build_ext import build_ext


class BuildOps(BuildExtension):
    def run(self) -> None:
        # Paddle's own run() adds a Python stub and renames the library; ops/paddle_device.py loads it.
        build_ext.run(self)
        # Paddle compiles inside the folder that becomes the wheel.
        rmtree(Path(self.build_lib, self.build_temp), ignore_errors=True)
        for record in Path(self.build_lib).rglob("version.txt"):
            record.unlink()


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("custom_ops").glob(pattern))


def nvcc_flags() -> list[str]:
    # PTX is not enough for Blackwell, since a driver older than the toolkit cannot compile it.
    blackwell = (100, 120) if tuple(map(int, paddle.version.cuda().split(".")[:2])) >= (12, 8) else ()
    native = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in (80, 89, 90, *blackwell)]
    # Any other GPU after Hopper compiles this PTX when it starts.
    return ["-O3", *native, "-gencode=arch=compute_90,code=compute_90"]


# No -march: targets are chosen at run time. No contraction: every tile shape must round alike.
CXX_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"]
# Paddle's error messages name their source file, which would put the build machine's paths in the library.
CXX_FLAGS += [
    f"-fmacro-prefix-map={Path.cwd()}=.",
    f"-fmacro-prefix-map={Path(paddle.__file__).parent}=paddle",
]

sources = files("paddle_binding.cc", "common/*.cc", "cpu_ops/*.cc")
headers = [*files("**/*.h", "**/*.cuh"), "fastdeploy_lite/layout.h"]
shared = {"name": "fastdeploy_lite.model_executor.ops.fastdeploy_ops", "depends": headers}
if paddle.is_compiled_with_cuda():
    ops = CUDAExtension(
        sources=sources + files("gpu_ops/*.cu"),
        extra_compile_args={"cxx": [*CXX_FLAGS, "-DFD_WITH_CUDA"], "nvcc": nvcc_flags()},
        libraries=["cublasLt"],
        **shared,
    )
else:
    ops = CppExtension(sources=sources, extra_compile_args=CXX_FLAGS, **shared)
# Paddle is imported before the library is, so the build machine's path to it need not be recorded. The GPU
# build is made in place, and uses the CUDA libraries that Paddle brought.
cuda_libraries = (
    Path(paddle.__file__).parents[1].glob("nvidia/*/lib") if paddle.is_compiled_with_cuda() else []
)
ops.runtime_library_dirs = list(map(str, cuda_libraries))

setup(ext_modules=[ops], cmdclass={"build_ext": BuildOps.with_options(no_python_abi_suffix=False)})
