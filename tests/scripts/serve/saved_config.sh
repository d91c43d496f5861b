#!/usr/bin/env bash
# saved_config.sh FILTER...: serves nodes.toml as that command rewrites it, and reports the hub's status.
set -euo pipefail

"$@" "$SCRIPTS/serve/nodes.toml" >saved
softefa serve --config saved &
softefa status --wait 60 --json >report.json
