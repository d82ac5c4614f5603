#!/usr/bin/env bash
# What Debian or Ubuntu needs to build the server (`build`), only to run it (`run`), or for the tests of its
# playground (`browser`). Needs root.
set -euo pipefail
packages=(ca-certificates libgomp1 python3)
[[ ${1:-build} == build ]] && packages+=(g++ make python3-dev python3-venv)
[[ ${1:-} == browser ]] && packages=(chromium fonts-dejavu-core)
apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${packages[@]}"
apt-get clean
