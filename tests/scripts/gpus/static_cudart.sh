#!/usr/bin/env bash
# static_cudart.sh ARCHIVE: links a program with NVIDIA's static runtime, which doctor must name and a run must fail.
set -euo pipefail

echo 'int cudaFree(void *); int main() { return cudaFree(0); }' >main.c
gcc main.c "$1" -o static
softefa doctor -- ./static
if softefa run --gpus --instance p5.4xlarge -- ./static; then exit 1; fi
