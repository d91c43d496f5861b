#!/usr/bin/env bash
# in_shim.sh PROGRAM WHERE: runs panics.c with the offset of a function in the shim that panics.
set -euo pipefail

offset=$(nm "${LD_PRELOAD##*:}" | awk '/panic_cannot_unwind/ { print $1 }')
exec "$@" "$offset"
