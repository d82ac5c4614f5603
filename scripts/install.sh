#!/usr/bin/env bash
# The set-up that scripts/serve.sh does, without starting the server.
source "$(dirname "$0")/environment.sh"
prepare serve
