#!/bin/sh
# Runs the test under every check, with three different sets of network faults.
set -eu
for seed in 1 2 3; do
	softefa pair --check --chaos --seed "$seed" --require-traffic --timeout 60 \
		--report "report-$seed.json" -- ./transfer
done
