#!/usr/bin/env bash
# neighbours.sh BUGS: a checked run hosts a fabric, on whose one node two other runs misuse the card.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

softefa run --fabric fab --check --capture one.pcapng --report report.json -- \
	sh -c "$1 stale_key fixed; touch hosting; until [ -e end ]; do sleep 0.01; done" &
await_file hosting
status=0
softefa run --fabric fab --check --capture two.pcapng -- "$1" buffer_changed || status=$?
echo "checked $status"
softefa run --fabric fab -- "$1" buffer_changed 2>unchecked
grep -c misuse unchecked || true
touch end
wait $!
