#!/usr/bin/env bash
# two_torchruns.sh [HOST HOST]: starts both halves of one job of four workers, through ssh if hosts are given.
set -euo pipefail

half() {
	${2:+ssh "$2"} torchrun --nnodes 2 --node-rank "$1" --nproc-per-node 2 --master-addr 127.0.0.1 \
		--no-python "$SCRIPTS/placement/where.sh"
}

half 0 "${1:-}" &
half 1 "${2:-}"
wait $!
