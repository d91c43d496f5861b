#!/usr/bin/env bash
# This runs each query of iproute2's `rdma` on a node that has traffic.
set -euo pipefail
. "$SCRIPTS/seeing/lib.sh"

softefa run -- rdma link
softefa run -- rdma statistic show
softefa run -- rdma resource
for kind in qp cq mr pd ctx cm_id; do softefa run -- rdma resource show $kind; done
softefa run -- rdma resource show qp link rdmap79s0/1 lqpn 256
