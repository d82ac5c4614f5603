#!/usr/bin/env bash
# Compiles and links every CUDA file, and compiles Paddle's binding for the GPU. It needs nvcc, but no GPU.
source "$(dirname "$0")/environment.sh"
prepare serve
cd "$root"

if ! echo '#include <cublasLt.h>' | nvcc -E -x cu - >/dev/null 2>&1; then
  release=$(nvcc --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
  [[ $release == 12.* ]] && wheel=nvidia-cublas-cu12 || wheel=nvidia-cublas
  [[ -d .venv/cublas ]] || "$serve_python" -m pip install --quiet --no-deps --target .venv/cublas "$wheel==$release.*"
  CUBLAS=$(dirname "$root"/.venv/cublas/nvidia/*/include)
  export CUBLAS
fi
make --silent -j"$(nproc)" -C custom_ops ../.venv/kernels/cuda.so
# Loading it fails if a symbol is missing.
"$serve_python" -c 'import ctypes; ctypes.CDLL(".venv/kernels/cuda.so")'

paddle=$(site_packages "$serve_python")/paddle/include
python_headers=$("$serve_python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
# With the host compiler and the toolkit's headers, as Paddle's build does it.
toolkit=$(nvcc --dryrun -E -x cu /dev/null 2>&1 | sed -n 's/^#\$ TOP=//p')/include
"${CXX:-g++}" -std=c++17 -Wall -Wextra -Werror -DPADDLE_WITH_CUDA -DPADDLE_EXTENSION_NAME=ops \
  -isystem "$paddle" -isystem "$paddle/third_party" -isystem "$python_headers" \
  -isystem "$toolkit" -isystem "$toolkit/cccl" -c custom_ops/paddle_binding.cc -o /dev/null
echo "The CUDA code compiles."
