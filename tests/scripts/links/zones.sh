#!/usr/bin/env bash
# This tries a ping-pong between two hosts whose nodes are in different zones.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

for node in a b; do printf '[[node]]\nname = "%s"\nzone = "%s"' $node $node >$node.toml; done
one --config a.toml &
two --config b.toml &
await_link
ping_pong
