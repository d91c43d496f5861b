#!/usr/bin/env bash
# across_hosts.sh PROGRAM: under three_hosts.sh, has a target on another host stopped, and then cuts the link to it.
set -euo pipefail
. "$SCRIPTS/hangs/lib.sh"

for host in 1 2 3; do serve $host & done
for host in 1 2; do on $host softefa status --wait 60 >/dev/null; done
PARTNER_FABRIC=$PWD/host2 softefa run --fabric host1 --fault timeout=10min --report report.json -- "$1" stopped &
await_wait host1 'has waited'
await_wait host1 'is stopped'
await_wait host2 'has waited'
softefa status --fabric host1
cut_off 2
await_wait host1 'is down'
interrupt $! TERM
