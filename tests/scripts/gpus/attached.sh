#!/usr/bin/env bash
# This prints what a shell sees that `softefa env` has attached, with and without GPUs.
set -euo pipefail

look() {
	(
		eval "$(softefa env "$@")"
		python3 -c 'import ctypes; print("cuInit", ctypes.CDLL("libcuda.so.1").cuInit(0))' 2>/dev/null || echo none
		env test ! -e /sys/module/efa_nv_peermem/version || nvidia-smi --query-gpu=count --format=csv,noheader -i 0
	) | xargs
}

softefa serve --fabric some --instance p4d.24xlarge &
softefa serve --fabric all --instance p4d.24xlarge --gpus &
look --fabric some
look --fabric some --gpus
look --fabric all
look --fabric all --node plain --instance c5n.18xlarge
softefa cdi --fabric some --gpus --node node0 | grep -c 'preload-gpus\|nvidia-smi"'
if softefa env --fabric all --node plain --gpus; then exit 1; fi
