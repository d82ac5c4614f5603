#!/usr/bin/env bash
# Sets up whatever is missing, then runs a file of requests. Usage: scripts/run_batch.sh -i IN -o OUT [server flags]
source "$(dirname "$0")/environment.sh"
prepare serve
become fastdeploy_lite.entrypoints.openai.run_batch "$@"
