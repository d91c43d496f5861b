#!/usr/bin/env bash
# hub_goes.sh STATUS [OPTION...]: kills the hub under a run, whose command then exits with that status.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa serve --fabric fab &
softefa status --fabric fab --wait 1min >/dev/null
softefa run --fabric fab --report report.json "${@:2}" -- sh -c "kill -9 $!; while softefa status; do :; done; exit $1"
