#!/usr/bin/env bash
# metrics.sh PROGRAM...: prints the first host's metrics, after some traffic and after that program.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one --metrics 127.0.0.1:9471 &
two &
await_link
ping_pong >&2
softefa run --fabric one --node a -- "$@" >&2 || true
softefa status --fabric one --json >report.json
python3 -c 'import urllib.request; print(urllib.request.urlopen("http://127.0.0.1:9471/metrics").read().decode(), end="")'
