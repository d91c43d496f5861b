#!/usr/bin/env bash
# terminal.sh PROGRAM: shows a hang in `top` and in `status --json`, and ends it with the terminal's Ctrl-C.
set -euo pipefail
. "$SCRIPTS/hangs/lib.sh"

export SHELL=/bin/sh
tmux new-session -d -s job "exec softefa run --fabric fab -- $1 send 2>log"
await_wait fab 'has no receive'
softefa status --fabric fab --json >report.json
tmux new-session -d -s top -x 200 -y 30 'softefa top --fabric fab'
until tmux capture-pane -p -t top | grep 'has no receive'; do sleep 0.2; done
tmux capture-pane -p -t top
tmux send-keys -t job C-c
while tmux has-session -t job 2>/dev/null; do sleep 0.1; done
cat log >&2
