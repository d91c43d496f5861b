#!/usr/bin/env bash
# one_run.sh OPTIONS PROGRAM...: a run on the first host starts a program on the second, as a launcher would.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
two &
await_link
read -ra options <<<"$1"
softefa run --fabric one --node a --report report.json "${options[@]}" -- softefa run --fabric two --node b -q -- "${@:2}"
