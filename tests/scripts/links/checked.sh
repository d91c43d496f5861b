#!/usr/bin/env bash
# checked.sh PROGRAM NAME OPTION...: runs a scenario under --check and those options, with its partner on another host.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
two &
await_link
PARTNER_FABRIC=$PWD/two softefa run --fabric one --check --report report.json "${@:3}" -- "$1" "$2"
