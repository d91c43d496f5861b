#!/usr/bin/env bash
# This sends SIGINT to a guest's run, whose command answers it with status 9.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

# Without job control, a background job ignores SIGINT.
set -m
# The child that will sleep makes the file. A child that started after the signal would miss it, and delay the trap.
softefa vm -- sh -c 'trap "echo caught; exit 9" INT; (touch started; exec sleep 600); exit 1' &
await_file started
kill -INT $!
wait $! || echo status $?
nothing_is_left
