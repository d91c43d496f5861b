#!/usr/bin/env bash
# This kills both programs of a pair, so that libfabric leaves its own files in /dev/shm for softefa to remove.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa pair -- fi_pingpong -p efa -e rdm -I 999999999 &
until [ -n "$(ls /dev/shm)" ]; do sleep 0.01; done
read -r worker <<<"$(cat /proc/$!/task/$!/children)"
read -ra children <<<"$(cat "/proc/$worker/task/$worker/children")"
kill -KILL "${children[@]}"
wait $! || true
nothing_is_left
