#!/usr/bin/env bash
# to_process.sh PROGRAM...: runs its server as a process and its client in a guest.
set -euo pipefail

softefa run --fabric fabric -- "$@" &
until ss -Htl | grep -q .; do sleep 0.1; done
softefa vm --fabric fabric --node node1 --network --check --report report.json -- "$@" 10.0.2.2
wait $!
