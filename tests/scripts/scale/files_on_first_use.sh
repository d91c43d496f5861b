#!/bin/bash
# Lists the nodes that have a sysfs, before and after two of them are used.
set -euo pipefail

if [ $# = 0 ]; then
	exec softefa run --fabric fab --nodes 256 --instance p5.48xlarge -- "$0" inside
fi
nodes_with_sysfs() { find fab/softefa-hub/nodes -maxdepth 3 -path '*/sys/class' | cut -d/ -f4 | sort; }

nodes_with_sysfs
SOFTEFA_NODE=node100 ibv_devices | grep -c rdmap
SOFTEFA_NODE=node200 bash -c 'set -- /sys/class/infiniband/*; echo $#'
SOFTEFA_NODE=node255 bash -c 'cat /sys/class/infiniband/*/ports/1/hw_counters/tx_bytes' | sort -u
nodes_with_sysfs
