#!/bin/busybox sh
# shellcheck shell=sh
# counter.sh PROGRAM...: a static shell reads a counter before and after that program, which makes traffic.
set -eu

counter=$(echo /sys/class/infiniband/*/ports/1/hw_counters/tx_pkts)
read -r count <"$counter"
echo "before: $count"
"$@"
while read -r count <"$counter" && [ "$count" = 0 ]; do sleep 0.1; done
echo "after: $count"
