#!/usr/bin/env bash
# stopped_waiter.sh PROGRAM: stops the process whose request is stuck, as a debugger would.
set -euo pipefail
. "$SCRIPTS/hangs/lib.sh"

softefa run --fabric fab --report report.json -- "$1" stopped-waiter &
await_wait fab 'has no receive'
kill -STOP "$(softefa status --fabric fab | sed -n 's/^waiting: request .* of node0 ([^ ]* \([0-9]*\)).*/\1/p')"
await_wait fab 'is stopped'
interrupt $! TERM
