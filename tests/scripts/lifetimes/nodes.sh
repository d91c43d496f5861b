#!/usr/bin/env bash
# This adds, lists and removes nodes, and fails if a removed one has left a file.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa serve &
softefa node add trainer store --instance ml.p4d.24xlarge
softefa node add trainer
softefa run --fabric softefa-fabric --node passing -- true
softefa node list
softefa node remove trainer stoer || echo "status $?"
softefa node add store --cards 1 || echo "status $?"
softefa node remove trainer passing
softefa node list --json >report.json
softefa status | grep -c '^[a-z]'
find softefa-fabric -name 'trainer*' -o -lname trainer -o -name 'passing*'
