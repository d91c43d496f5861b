#!/usr/bin/env bash
# This prints the first QP number and the first key of each of two hosts.
set -euo pipefail
. "$SCRIPTS/links/lib.sh"

one &
two &
await_link
program=(ib_write_bw -c SRD -x 0 -F -n 5)
softefa run --fabric one --node a -- "${program[@]}" >/dev/null &
until ss -Hltn | grep -q 18515; do sleep 0.05; done
softefa run --fabric two --node b --require-traffic -- "${program[@]}" 127.0.0.1 | grep -o '\(QPN\|RKey\) 0x[0-9a-f]*'
wait $!
