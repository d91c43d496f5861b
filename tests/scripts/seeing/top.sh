#!/usr/bin/env bash
# top.sh SCENARIOS: shows `status` and `top` with traffic, and with a finding from a program whose name has an escape sequence.
set -euo pipefail
. "$SCRIPTS/seeing/lib.sh"

name=$'\e[2Jevil"'
cp "/mnt/built/$1" "$name"
softefa run --node node2 -- "./$name" ones_own_rkey_is_not_the_peers 2>/dev/null
softefa status --json | python3 -c 'import json, sys
assert "\x1b[2Jevil\"" in [it["program"] for it in json.load(sys.stdin)["findings"]]'
softefa status

SHELL=/bin/sh tmux new-session -d -x 140 -y 30 'softefa top; echo $? > ended'
until tmux capture-pane -p | grep -E 'node1 +node0 +[0-9.]+ .iB'; do sleep 0.2; done
tmux capture-pane -p >&2
tmux send-keys q
until [ -s ended ]; do sleep 0.1; done
[ "$(cat ended)" = 0 ]
