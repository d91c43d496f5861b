#!/usr/bin/env bash
# timed.sh COUNT COMMAND...: runs the command that many times, and prints the mean microseconds.
set -euo pipefail

start=${EPOCHREALTIME/./}
for ((run = 0; run < $1; run++)); do "${@:2}"; done
echo $(((${EPOCHREALTIME/./} - start) / $1))
