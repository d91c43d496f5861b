#!/usr/bin/env bash
# without_io_uring.sh FILTER: runs a ping-pong with the second hub under that program, and counts each hub's rings.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
first=$!
UNDER=$1 two &
second=$!
await_link
ping_pong
for hub in $first $second; do
	echo "rings: $(find "/proc/$hub/fd" -lname '*io_uring*' | wc -l)"
done
