#!/usr/bin/env bash
# This sends 100 messages between two shells that `softefa env` has attached.
set -euo pipefail

softefa serve &
program=(ib_send_bw -c SRD -x 0 -F -s 64 -n 100)
(
	eval "$(softefa env --node left)"
	"${program[@]}"
) &
until ss -Htl | grep -q .; do sleep 0.1; done
eval "$(softefa env --node right)"
"${program[@]}" 127.0.0.1
wait $!
softefa status --json >report.json
