#!/usr/bin/env bash
# This gives the two hubs different keys.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

head -c 32 /dev/urandom >key2
one &
two &
await_line one 'different key'
await_line two 'different key'
softefa status --fabric two --wait 0.5
