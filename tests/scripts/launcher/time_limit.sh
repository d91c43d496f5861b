#!/usr/bin/env bash
# This lets a guest run into its time limit.
set -euo pipefail
. "$SCRIPTS/launcher/lib.sh"

softefa vm --timeout 2 -- sleep 600 || echo status $?
nothing_is_left
