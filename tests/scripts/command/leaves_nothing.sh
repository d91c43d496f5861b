#!/usr/bin/env bash
# leaves_nothing.sh COMMAND...: runs the command, prints its status, and fails if it has left anything behind.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

status=0
"$@" || status=$?
echo "status $status"
nothing_is_left
