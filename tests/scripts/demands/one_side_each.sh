#!/usr/bin/env bash
# This has a run write to another run. Each must get the credit, although the bytes are counted only once.
set -euo pipefail

program=(ib_write_bw -c SRD -x 0 -F -s 1024 -n 100)
demands=(--require-traffic --require 'write,bytes=100K,every-node')
softefa serve --fabric fab &
softefa status --fabric fab --wait 60 >/dev/null
softefa run --fabric fab --node left "${demands[@]}" -- "${program[@]}" &
until ss -Hltn | grep -q 18515; do sleep 0.05; done
softefa run --fabric fab --node right "${demands[@]}" --report report.json -- "${program[@]}" 127.0.0.1
wait $!
