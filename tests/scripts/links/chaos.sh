#!/usr/bin/env bash
# This runs a ping-pong under the chaos that one hub asks for, and prints that hub's status.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

two &
sleep 0.3
one --chaos &
await_link
ping_pong
softefa status --fabric one --json
