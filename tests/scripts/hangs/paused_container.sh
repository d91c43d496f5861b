#!/usr/bin/env bash
# This pauses a container from which another reads.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"
. "$SCRIPTS/hangs/lib.sh"

program=(ib_read_bw -c SRD -x 0 -F --run_infinitely)
start a node0 debian13 "${program[@]}"
await_listener a
start b node1 debian13 "${program[@]}" a
until softefa status --fabric fab | grep reads >/dev/null; do sleep 0.1; done
docker pause "$id-a"
await_wait fab 'is stopped'
await_wait fab 'has waited'
write_report
