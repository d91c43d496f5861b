#!/usr/bin/env bash
# guest.sh PROGRAM...: runs its server on the first host, and its client in a guest of the second.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
two &
await_link
softefa run --fabric one --node a -- "$@" &
until ss -Hltn | grep -q 47592; do sleep 0.05; done
softefa vm --fabric two --node b --network --check --report report.json -- "$@" 10.0.2.2
wait $!
