#!/usr/bin/env bash
# beside_another_run.sh OPTION...: demands traffic of a run that only watches another one on its fabric.
set -euo pipefail

softefa serve --fabric fab &
softefa status --fabric fab --wait 60 >/dev/null
softefa run --fabric fab --require-traffic --report report.json "$@" -- \
	sh -c 'touch begun; until [ -e ended ]; do sleep 0.05; done' &
until [ -e begun ]; do sleep 0.05; done
softefa pair --fabric fab --quiet --require-traffic -- ib_send_bw -c SRD -x 0 -F -s 64 -n 100 >/dev/null
touch ended
wait $!
