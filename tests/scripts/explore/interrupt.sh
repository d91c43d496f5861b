#!/usr/bin/env bash
# interrupt.sh TEXT ARGUMENT...: explores until the progress shows TEXT, and lists what is then on disk.
set -euo pipefail

# Without job control, a background command ignores SIGINT.
set -m
mkdir scratch
TMPDIR=$PWD/scratch softefa explore --report report.json "${@:2}" 2>progress &
until grep -qs "$1" progress || ! kill -0 $!; do sleep 0.05; done
kill -INT $! || true
status=0
wait $! || status=$?
cat progress >&2
ls softefa-explore/*
echo "left behind: [$(ls -A scratch)]"
exit $status
