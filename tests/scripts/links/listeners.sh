#!/usr/bin/env bash
# This lists the listening sockets while two hubs run without --listen.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

two &
softefa serve &
softefa status --wait 60 >/dev/null
await_line two 'no link'
ss -Hltun
