#!/usr/bin/env bash
# run.sh ROOT: runs rdma-core's Python suite, from the package that is unpacked there, and lists the tests that pass.
set -euo pipefail

cd /tmp
cp -r "$1/usr/share/doc/rdma-core/tests" .
gunzip -r tests
softefa run --require-traffic -- python3 /mnt/programs/list_passes.py --dev rdmap79s0
