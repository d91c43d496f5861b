#!/usr/bin/env bash
# Runs each test in a process and on a fabric of its own, several at a time.
# cargo-nextest makes the processes itself, and needs only: runner = "softefa run --fabric= --"
set -euo pipefail
"$@" --list --format terse | sed -n 's/: test$//p' |
	xargs -r -n 1 -P "$(nproc)" softefa run --fabric= --quiet -- "$1" --exact
