#!/usr/bin/env bash
# This kills a container during a transfer, and then runs a new pair on the same nodes.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

program=(ib_read_bw -c SRD -x 0 -F)
start a node0 debian13 "${program[@]}" --run_infinitely
await_listener a
start b node1 debian13 "${program[@]}" --run_infinitely a
until softefa status --fabric fab | grep -q reads; do sleep 0.1; done
softefa status --fabric fab
docker kill "$id-a"
finish b || echo the peer failed

start c node0 debian13 "${program[@]}"
await_listener c
start d node1 debian13 "${program[@]}" c
finish d
finish c
write_report
