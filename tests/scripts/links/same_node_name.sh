#!/usr/bin/env bash
# This gives both hubs a node0: first from the start, and then by a run after they have linked.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one --nodes 1 &
two --nodes 2 &
for hub in one two; do await_line $hub 'two hosts have a node named node0'; done
kill $!
wait $!
two &
await_link
softefa run --fabric two -- true
