#!/usr/bin/env bash
# This sends SIGTERM to a run whose command answers it with status 9.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa run -- sh -c 'trap "exit 9" TERM; touch ready; while :; do sleep 0.01; done' &
await_file ready
kill $!
wait $!
