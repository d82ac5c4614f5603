"""Builds the custom ops. The package's metadata is in pyproject.toml."""

from pathlib import Path
from shutil import rmtree

from paddle.utils.cpp_extension import BuildExtension, CppExtension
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


ops = CppExtension(
    name="fastdeploy_lite.model_executor.ops.fastdeploy_cpu_ops",
    sources=files("paddle_binding.cc", "common/*.cc", "cpu_ops/*.cc"),
    depends=files("**/*.h"),
    # No -march: targets are chosen at run time. No contraction: every tile shape must round alike.
    extra_compile_args=["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"],
)
# Paddle is imported before the library is, so the build machine's path to it need not be recorded.
ops.runtime_library_dirs = []

setup(ext_modules=[ops], cmdclass={"build_ext": BuildOps.with_options(no_python_abi_suffix=False)})
