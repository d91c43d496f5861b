#!/usr/bin/env bash
# This tries a fabric with no hub, a second hub, a killed hub and a new one, which must leave the directory empty.
set -euo pipefail

softefa status && exit 1

softefa serve &
softefa status --wait 60
softefa serve && exit 1
kill -9 $!
wait $! || true
softefa status && exit 1

softefa serve &
softefa status --wait 60
kill $!
wait $!
[ -z "$(ls softefa-fabric)" ]
