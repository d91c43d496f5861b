#!/usr/bin/env bash
# build.sh x86_64|aarch64: builds the command for glibc 2.17 on that machine, and prints where it is.
# It needs cargo-zigbuild, Zig, and Rust's standard library for the machine.
set -euo pipefail
cd "$(dirname "$0")/.."
directory=$(realpath -m "${CARGO_TARGET_DIR:-target}/portable")
# A cargo that has started this script may be of another version than the one on PATH.
unset CARGO
SOFTEFA_ZIG=python-zig CARGO_PROFILE_RELEASE_STRIP=symbols cargo-zigbuild zigbuild --release --locked --package softefa \
	--target "$1-unknown-linux-gnu.2.17" --target-dir "$directory" >&2
echo "$directory/$1-unknown-linux-gnu/release/softefa"
