#!/usr/bin/env bash
# This stops QEMU, and then sends SIGTERM to the run.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

softefa vm -- sh -c 'touch started; sleep 600' &
await_file started
for process in /proc/[0-9]*; do
	if grep -qs qemu-system "$process/cmdline" && grep -q ld-linux "$process/comm"; then
		kill -STOP "${process#/proc/}"
	fi
done
kill $!
wait $! || echo status $?
nothing_is_left
