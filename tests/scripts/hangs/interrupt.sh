#!/usr/bin/env bash
# interrupt.sh PATTERN SUBCOMMAND ARGUMENT...: ends that run with SIGTERM, once `status` shows the pattern.
set -euo pipefail
. "$SCRIPTS/hangs/lib.sh"

softefa "$2" --fabric fab --report report.json "${@:3}" &
await_wait fab "$1"
softefa status --fabric fab
interrupt $! TERM
