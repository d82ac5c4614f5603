#!/usr/bin/env bash
# Sets up whatever is missing, then runs the tests. Usage: scripts/test.sh [pytest args]
source "$(dirname "$0")/environment.sh"
prepare test
cd "$root"
exec "$test_python" -m pytest "$@"
