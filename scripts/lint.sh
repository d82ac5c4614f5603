#!/usr/bin/env bash
# Checks formatting, types, import layers and compiler warnings.
source "$(dirname "$0")/environment.sh"
prepare test
cd "$root"
export PATH=$root/.venv/test/bin:$PATH
ruff check .
ruff format --check .
mypy
lint-imports --no-cache
find custom_ops fastdeploy_lite/layout.h -type f ! -name Makefile -print0 | xargs -0 clang-format --dry-run --Werror
# Paddle's build silences all warnings, so they are checked here.
make --silent -j"$(nproc)" -C custom_ops ../.venv/kernels/emulated.so
paddle=$(site_packages "$serve_python")/paddle/include
"${CXX:-g++}" -std=c++17 -Wall -Wextra -Werror -fsyntax-only -DPADDLE_EXTENSION_NAME=ops \
  -isystem "$paddle" -isystem "$paddle/third_party" \
  -isystem "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" custom_ops/paddle_binding.cc
