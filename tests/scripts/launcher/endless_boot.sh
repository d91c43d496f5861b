#!/usr/bin/env bash
# The kernel waits for a disk that never comes, and softefa says so without being asked.
set -euo pipefail

softefa vm --append 'rdinit=/absent root=/dev/vda rootwait loglevel=7' -- true 2>log &
until grep -qs 'has not finished booting' log; do sleep 1; done
kill $!
wait $! || echo "status $?"
cat log >&2
