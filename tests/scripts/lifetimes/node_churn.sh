#!/usr/bin/env bash
# node_churn.sh PROGRAM ROUNDS NODES: in each round, makes and removes that many nodes under traffic. It then prints
# the hub's descriptors, mappings, files and resident KiB.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa serve --fabric fab &
hub=$!
variables=$(softefa env --fabric fab --node steady)

descriptors() {
	find /proc/$hub/fd -mindepth 1 | wc -l
}

# The hub has its listener, a spare, and both ends of its own connection.
is_idle() {
	[ "$(find /proc/$hub/fd -lname 'socket:*' | wc -l)" = 4 ]
}

for ((round = 0; round < $2; round++)); do
	(
		eval "$variables"
		NODES=$3 "$1" nodes_come_and_go 2> >(grep -v 'has been removed' >&2)
	)
	softefa status --fabric fab >/dev/null
	await is_idle
	echo "$(descriptors)" \
		"$(grep -c memfd: /proc/$hub/maps) $(find fab | wc -l) $(awk '/^VmRSS/ { print $2 }' /proc/$hub/status)"
done
softefa status --fabric fab --json >report.json
kill $hub
