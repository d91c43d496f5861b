#!/usr/bin/env bash
# peer.sh PROGRAM: lets a process outlive a peer that panics. A run would end both, so this uses a lasting fabric.
set -euo pipefail

softefa serve --nodes 2 &
hub=$!
(
	eval "$(softefa env)"
	"$SCRIPTS/panics/in_shim.sh" "$1" peer
)
kill $hub
wait $hub
