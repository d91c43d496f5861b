#!/usr/bin/env bash
# This clears another host's rule while that host is stopped, and waits until the rule has gone there too.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one --fault loss=5% &
first=$!
two &
await_link
kill -STOP $first
await_line two 'gone silent'
softefa fault clear --fabric two
kill -CONT $first
while softefa fault list --fabric one | grep -q loss; do sleep 0.1; done
