#!/usr/bin/env bash
# one_view.sh PROGRAM...: runs a program with a bug on the second host, where only the first has asked for --check.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one --check &
first=$!
two &
await_link
softefa run --fabric two --node b -q -- "$@"
softefa status --fabric one --json >report.json
kill $!
wait $! || true
kill $first
wait $first
