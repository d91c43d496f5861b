#!/usr/bin/env bash
# This saves the second hub's key with a byte order mark and Windows line ends.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

printf '\xef\xbb\xbf%s\r\n\r\n' "$(cat key)" >key2
one &
two &
await_link
