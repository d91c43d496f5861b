#!/usr/bin/env bash
# next_hub.sh PROGRAM: replaces the hub twice under a process, once after a clean stop and once after a kill.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa serve --fabric fab &
hub=$!
variables=$(softefa env --fabric fab --node survivor)
(
	eval "$variables"
	exec "$1" a_process_finds_the_next_hub
) &
survivor=$!
for signal in TERM KILL; do
	await is_stopped $survivor
	kill -$signal $hub
	wait $hub || true
	softefa serve --fabric fab &
	hub=$!
	softefa status --fabric fab --wait 1min >/dev/null
	kill -CONT $survivor
done
wait $survivor
softefa status --fabric fab --json >report.json
