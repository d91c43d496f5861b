#!/bin/sh
# scenarios.sh PROGRAM NAME...: in a guest, runs each scenario without root's capabilities.
set -eux

program=$1
shift
for name; do
	setpriv --bounding-set=-all --inh-caps=-all "$program" "$name"
done
