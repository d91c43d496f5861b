#!/usr/bin/env bash
# This runs a ping-pong and kills the second hub, twice over.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
for _ in 1 2; do
	two &
	second=$!
	await_link
	ping_pong
	kill -9 $second
	wait $second || true
done
