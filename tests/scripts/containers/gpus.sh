#!/usr/bin/env bash
# This gives a container the GPUs of its node, and asks nvidia-smi and CUDA for them.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

# shellcheck disable=SC2046 # docker-args prints words for the shell to split.
docker run --rm --label "$id" --network none --user 1001 --read-only --cap-drop ALL \
	$(softefa docker-args --fabric fab --node gpu --instance p4d.24xlarge --gpus) softefa-test-debian13 python3 -c '
import ctypes, os
address = ctypes.c_void_p()
assert ctypes.CDLL("libcudart.so").cudaMalloc(ctypes.byref(address), 5 << 20) == 0
os.system("nvidia-smi -i 0 --query-gpu=name,memory.used --format=csv,noheader")'
