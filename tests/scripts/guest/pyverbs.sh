#!/usr/bin/env bash
# pyverbs.sh TESTS: runs those of rdma-core's Python tests in a guest. Spaces separate their names.
set -euo pipefail

cp -r /usr/share/doc/rdma-core/tests /mnt/programs/list_passes.py .
gunzip -r tests
python3 -m compileall -qq tests
ONLY=$1 softefa vm --require-traffic -- python3 list_passes.py --dev efa_0
