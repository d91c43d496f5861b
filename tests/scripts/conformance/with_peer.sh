#!/usr/bin/env bash
# with_peer.sh OPTION...: in a run, records node0 with node1 as its peer.
set -euo pipefail

SOFTEFA_NODE=node1 softefa conformance record --listen 127.0.0.1 &
softefa conformance record --peer 127.0.0.1 "$@" card.json
wait $!
