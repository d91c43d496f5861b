#!/usr/bin/env bash
# Inside a run, this shows the card's character device, its driver and its counters.
set -euo pipefail

test -c /dev/infiniband/uverbs0
ls -l /dev/infiniband/uverbs0 /sys/class/infiniband/
readlink -f /sys/class/infiniband/rdmap79s0/device/driver
ibv_devinfo >/dev/null
cd /sys/class/infiniband/rdmap79s0/hw_counters
grep -r . .
