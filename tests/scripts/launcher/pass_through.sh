#!/usr/bin/env bash
# This passes streams, a file, a variable, an argument and an exit status through a guest.
set -euo pipefail

head -c 3000000 /dev/urandom >in
status=0
# shellcheck disable=SC2016 # The guest must get these words as they are.
NOTE='a "b" $c' softefa vm -- sh -c 'cat; echo "$NOTE" $1 $PWD $(ip route) >&2; cp in copy; echo > /usr/x; exit 7' - é \
	<in >out || status=$?
cmp in out
cmp in copy
[ -O copy ]
exit $status
