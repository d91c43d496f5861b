#!/usr/bin/env bash
# This adds, lists and clears rules on a hub, and kills a run that has added one of its own.
set -euo pipefail

softefa serve &
softefa status --wait 60 >&2
softefa fault add delay=1ms loss=1% --seed 7
softefa fault clear 1
# shellcheck disable=SC2016 # The inner shell's parent is softefa.
softefa run --fabric softefa-fabric --fault block -- sh -c 'softefa fault list; kill -9 $PPID' || true
softefa fault list --json >report.json
softefa fault clear 9
