#!/usr/bin/env bash
# two_runs.sh FABRIC: sends 100 messages between two runs that share the directory, which must then be gone.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

program=(ib_send_bw -c SRD -x 0 -F -s 64 -n 100)
softefa run --fabric "$1" --node left -- "${program[@]}" &
until grep -q ':4853 .* 0A ' /proc/net/tcp*; do sleep 0.01; done
softefa run --fabric "$1" --node right --report report.json -- "${program[@]}" 127.0.0.1
wait $!
[ ! -e "$1" ]
await nothing_is_left
