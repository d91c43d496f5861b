#!/usr/bin/env bash
# pair.sh SERVER_IMAGE CLIENT_IMAGE PROGRAM...: runs the program between two containers.
set -euo pipefail
. "$SCRIPTS/containers/lib.sh"

start a node0 "$1" "${@:3}"
await_listener a
start b node1 "$2" "${@:3}" a
finish b
finish a
[ "$(stat -c %a fab)" = 700 ]
write_report
