#!/usr/bin/env bash
# Runs the op tests under AddressSanitizer and UBSan, and the thread pool's under ThreadSanitizer.
# The emulated CUDA kernels get their quicker tests, or with `scripts/sanitize.sh all`, every one.
source "$(dirname "$0")/environment.sh"
prepare test
cd "$root"

slow="follow_the_distribution or long_tail or afresh or any_model"
slow_emulated="$slow or (qkv_and_attend and not rotate) or emulated-43 or 128257 or random_requests"
[[ ${1:-} == all ]] && slow=nothing slow_emulated=nothing
op_tests=(tests/model_executor/test_{ops,delta_rule,quantization,sampling,post_process_normal}.py)

# These runtimes fail to start under the wide address randomization of some kernels.
fixed_layout=(setarch "$(uname -m)" --addr-no-randomize)
"${fixed_layout[@]}" true 2>/dev/null || fixed_layout=()

build() { make --silent -j"$(nproc)" -C custom_ops SANITIZE="$1" "../.venv/kernels/$1/$2"; }

# under SANITIZER RUNTIME KERNELS [pytest args]. Python is not built with a sanitizer, so the runtime is
# preloaded, and the C++ library with it for the sake of exceptions. Reports go to the uncaptured stderr.
under() {
  "${fixed_layout[@]}" env SANITIZE="$1" LD_PRELOAD="$(g++ -print-file-name="$2") $(g++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 TSAN_OPTIONS=halt_on_error=1 OPENBLAS_NUM_THREADS=1 \
    "$test_python" -m pytest --quiet --capture=sys -p no:cacheprovider --kernels "${@:3}"
}

build address emulated.so
build thread cpu.so
under address libasan.so avx512_bf16,avx2,portable "${op_tests[@]}" \
  tests/model_executor/test_{cpu_ops,checks}.py -k "not (paddle or $slow)" &
on_cpu=$!
status=0
under thread libtsan.so portable tests/model_executor/test_threads.py || status=1
under address libasan.so emulated "${op_tests[@]}" -k "not ($slow_emulated)" || status=1
wait $on_cpu || status=1
exit $status
