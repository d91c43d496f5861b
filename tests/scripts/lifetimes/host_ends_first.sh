#!/usr/bin/env bash
# host_ends_first.sh HOW: ends the run that hosts a fabric, while another needs its hub. HOW is a signal, `timeout`
# or `exit`. It prints the host's status.
set -euo pipefail
. "$SCRIPTS/command/lib.sh"

mkdir fab
touch fab/mine
mkfifo output
softefa run --fabric fab --timeout "$([ "$1" = timeout ] && echo 3s || echo 1h)" -- \
	sh -c 'touch hosting; until [ -e end ]; do sleep 0.01; done' >output 2>&1 &
host=$!
cat output >&2 &
reader=$!
await_file hosting
softefa run --fabric fab --node b --require-traffic -- sh -c 'touch joined; until [ -e ended ]; do sleep 0.01; done
	softefa pair --node b --node c -- ib_send_bw -c SRD -x 0 -F -s 64 -n 100 >/dev/null' &
guest=$!
await_file joined
case $1 in
exit) touch end ;;
timeout) ;;
*) kill "-$1" $host ;;
esac
status=0
wait $host || status=$?
# What is left of the host must not keep its output open.
wait $reader
touch ended
wait $guest
echo "status $status"
[ "$(ls fab)" = mine ]
await nothing_is_left
