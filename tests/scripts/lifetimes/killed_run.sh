#!/usr/bin/env bash
# killed_run.sh WHICH: kills the process that the user has started, its worker, or both.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

# shellcheck disable=SC2016 # The inner shell expands it.
softefa run -- sh -c 'echo $PPID >worker; (setsid env -i sleep 999 &); sh -c "trap : TERM; touch ready; sleep 999; :"' &
await_file ready
case $1 in
front) kill -KILL $! ;;
worker) kill -KILL "$(cat worker)" ;;
esac
wait $! || echo "status $?"
await has_no_process
# A worker that is killed leaves its files to the next run.
[ "$1" = front ] || softefa run true
nothing_is_left
