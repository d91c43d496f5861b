#!/usr/bin/env bash
# gcc.sh ARGUMENT...: compiles for the arm64 guests' root, with the compiler that built their efa.ko.
set -euo pipefail

root=$(echo "$SOFTEFA_CACHE"/arm64-debian13.*)
TOOLS=$(echo "$SOFTEFA_CACHE"/arm64-cross-build-tools.*)
export TOOLS
libraries=$root/usr/lib/aarch64-linux-gnu
exec "$TOOLS/usr/toolchain/gcc" -fno-use-linker-plugin --sysroot="$root" -B"$libraries" -Wl,-rpath-link="$libraries" "$@"
