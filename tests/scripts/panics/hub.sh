#!/usr/bin/env bash
# This makes the hub's thread panic under a command that has children. All must end, even one that ignores SIGTERM.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

status=0
"$SCRIPTS/panics/in_command.sh" softefa-hub softefa run -- \
	sh -c "trap '' TERM; setsid sleep 1000 & kill -TRAP \$PPID; sleep 1000" || status=$?
echo "status $status"
# The next run removes the files.
softefa run true
nothing_is_left
