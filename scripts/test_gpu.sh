#!/usr/bin/env bash
# Builds, tests and benchmarks the CUDA kernels on a GPU host that has no Paddle and no network.
# The host needs nvcc, make, and a python3 with torch, transformers, scipy, pytest and hypothesis.
#
#   scripts/test_gpu.sh fetch [PYTHON_VERSION]  where there is a network: fills .wheels/, to be copied along
#   scripts/test_gpu.sh [cuda [--no-peer]]      on the GPU host; --no-peer does not time transformers
#   scripts/test_gpu.sh avx2                    the same harness on CPU kernels and a tiny model
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
kernels=${1:-cuda}
missing=(msgspec pydantic pyzmq)  # what such a host is likely to lack

if [[ $kernels == fetch ]]; then
  exec "$python" -m pip download --quiet --only-binary=:all: --python-version "${2:-3.12}" \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest .wheels "${missing[@]}"
fi
export PYTHONPATH=$PWD:$PWD/.venv/wheels PYTHONUNBUFFERED=1
"$python" -c 'import msgspec, pydantic, zmq' 2>/dev/null ||
  "$python" -m pip install --quiet --no-index --find-links .wheels --target .venv/wheels "${missing[@]}"

pytest=("$python" -m pytest --quiet --tb=short --kernels "$kernels")
op_tests=(tests/model_executor/test_{ops,delta_rule,quantization,sampling,post_process_normal}.py)
status=0
if [[ $kernels == cuda ]]; then
  ARCHS=$("$python" -c 'import torch; print("%d%d" % torch.cuda.get_device_capability())')
  # The cuBLAS that torch brought, since one process can load only one.
  CUBLAS=$("$python" -c 'import nvidia, pathlib
print(next(pathlib.Path(nvidia.__path__[0]).glob("*/include/cublasLt.h")).parents[1])')
  export ARCHS CUBLAS
fi
"$python" -c "from tests.gpu.c_device import CDevice; CDevice('$kernels'), CDevice('portable')"  # builds

jobs=()
beside() {
  { output=$("$@" 2>&1) || failed=1; grep -v '^___' <<<"$output"; exit "${failed:-0}"; } &
  jobs+=($!)
}
# Each has a folder of its own, because pytest clears the shared one.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
beside "${pytest[@]}" --basetemp "$scratch/ops" "${op_tests[@]}"
beside "${pytest[@]}" --basetemp "$scratch/runner" -rP tests/gpu
if [[ $kernels == cuda ]]; then
  # Without torch's allocator each buffer is an allocation of its own, so an overrun is seen.
  for tool in memcheck racecheck; do
    beside env PYTORCH_NO_CUDA_MEMORY_CACHING=1 timeout 90 compute-sanitizer --tool $tool --error-exitcode 1 \
      --kernel-name kns=2fd4cuda "${pytest[@]}" --basetemp "$scratch/$tool" tests/gpu -k start_up_check_passes
  done
fi
for job in "${jobs[@]}"; do wait "$job" || status=1; done
timeout 240 "$python" -m tests.gpu.benchmark "$kernels" "${@:2}" || status=1
exit $status
