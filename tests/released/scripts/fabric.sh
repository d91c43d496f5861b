#!/usr/bin/env bash
# Runs a command beside a hub that has two nodes and one random rule.
set -euo pipefail

export SOFTEFA_FABRIC=/tmp/fabric
softefa serve --nodes 2 --fault loss=1% --seed 7 &
softefa status --wait 500 >&2
"$@"
