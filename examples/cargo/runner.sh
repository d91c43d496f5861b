#!/usr/bin/env bash
# Cargo calls this script in place of each test binary (see .cargo/config.toml). It lists the binary's tests and runs
# several at a time, each in its own process and on its own fabric, so that they share no limits or counters.
# cargo-nextest already starts a process for each test, so with it you need only: runner = "softefa run --fabric= --"
set -euo pipefail
"$@" --list --format terse | sed -n 's/: test$//p' |
	xargs -r -n 1 -P "$(nproc)" softefa run --fabric= --quiet -- "$1" --exact
