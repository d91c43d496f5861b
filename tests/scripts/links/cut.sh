#!/usr/bin/env bash
# cut.sh PROGRAM: under three_hosts.sh, starts the hubs for a program that cuts and heals their links.
set -euo pipefail

for host in 1 2 3; do serve $host & done
for host in 1 2; do on $host softefa status --wait 60; done
PARTNER_FABRIC=$PWD/host2 softefa run --fabric host1 --report report.json -- "$1"
