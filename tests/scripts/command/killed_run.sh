#!/usr/bin/env bash
# This kills softefa itself, and checks that the next run removes its files.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa run -- sh -c 'touch ready; exec sleep 999' &
await_file ready
kill -KILL $!
wait $! || true
[ -n "$(ls /tmp)" ]
softefa run true
[ -z "$(ls /tmp)" ]
