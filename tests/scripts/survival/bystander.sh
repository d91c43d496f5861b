#!/usr/bin/env bash
# A shell with a child becomes softefa, which must end its command's child and spare the shell's.
set -euo pipefail

(
	sleep 600 &
	echo $! >bystander
	exec softefa run -- sh -c 'sleep 600 & echo $! > own'
)
kill "$(<bystander)"
if kill "$(<own)"; then exit 1; fi
