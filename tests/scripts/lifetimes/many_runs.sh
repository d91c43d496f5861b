#!/usr/bin/env bash
# many_runs.sh COUNT: eight loops each make that many short runs on one fabric. It prints how many succeeded.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

for loop in {1..8}; do
	for ((run = 0; run < $1; run++)); do
		softefa run --fabric fab --node "node$((loop % 3))" -- ibv_devices | grep rdmap || echo "status $?" >&2
	done >"found$loop" &
done
wait
cat found* | wc -l
await nothing_is_left
