#!/usr/bin/env bash
# Rewrites the lock files from pyproject.toml. Needs uv. Arguments go to uv, such as --upgrade.
set -euo pipefail
cd "$(dirname "$0")/.."
compile=(uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate "$@")
# xgrammar declares these two, which come to 5 GB, and works without them.
"${compile[@]}" pyproject.toml --extra tracing --excludes <(printf 'torch\ntriton\n') \
  --output-file requirements/serve.lock
grep -o 'vllm-router==[0-9.]*' pyproject.toml | "${compile[@]}" - --output-file requirements/router.lock
# PaddleNLP declares these three. An export needs none, and they do not install on Python 3.13.
"${compile[@]}" requirements/paddlenlp.in --excludes <(printf 'fast-dataindex\nonnx\npaddle2onnx\n') \
  --output-file requirements/paddlenlp.lock
"${compile[@]}" --group test --constraints requirements/serve.lock --output-file requirements/test.lock
