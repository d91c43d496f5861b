#!/usr/bin/env bash
# This adds rules on one host, lists and clears them on the other, and lists what both have left.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one --fault delay=1us &
two --fault delay=1us &
await_link
softefa fault add --fabric one block >/dev/null
softefa fault list --fabric two | cut -d' ' -f3
softefa fault clear --fabric two
softefa fault list --fabric one
softefa fault list --fabric two
