#!/usr/bin/env bash
# ping_pong.sh INSTANCE0 INSTANCE1: runs a ping-pong of 1 MiB between nodes of those types, with one card each.
set -euo pipefail

printf '[[node]]\nname = "%s"\ninstance = "%s"\ncards = 1\n' node0 "$1" node1 "$2" >nodes.toml
softefa pair --config nodes.toml --report report.json -- fi_pingpong -p efa -e rdm -f efa -c -S 1048576 -I 5
