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
find custom_ops -type f -print0 | xargs -0 clang-format --dry-run --Werror
# Paddle's build silences all warnings, so they are checked here.
strict=("${CXX:-g++}" -std=c++17 -O3 -Wall -Wextra -Werror)
printf '%s\n' custom_ops/{common,cpu_ops}/*.cc | xargs -P "$(nproc)" -I {} "${strict[@]}" -c {} -o /dev/null
paddle=$(site_packages "$serve_python")/paddle/include
"${strict[@]}" -fsyntax-only -DPADDLE_EXTENSION_NAME=ops -isystem "$paddle" -isystem "$paddle/third_party" \
  -isystem "$(python -c 'import sysconfig; print(sysconfig.get_path("include"))')" custom_ops/paddle_binding.cc
