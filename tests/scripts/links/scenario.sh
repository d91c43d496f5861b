#!/usr/bin/env bash
# scenario.sh PROGRAM NAME: runs a verbs scenario with its partner on another host.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
two &
await_link
PARTNER_FABRIC=$PWD/two softefa run --fabric one -- "$1" "$2"
softefa status --fabric two --json >report.json
