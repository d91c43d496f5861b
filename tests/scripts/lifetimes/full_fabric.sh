#!/usr/bin/env bash
# This makes more nodes in short runs than a fabric has room for, and prints the first and the last that are left.
set -euo pipefail

# shellcheck disable=SC2016 # The inner shell expands these.
softefa run --fabric fab --node first --cards 32 -- bash -euc '
	for number in {1..260}; do softefa run --node "n$number" --cards 32 -- true; done
	softefa node list | cut -d" " -f1 | sort -V | sed -n "1,2p;\$p"'
