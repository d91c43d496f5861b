#!/bin/sh
# in_guest.sh efa|rxe PROGRAM...: in a guest, runs both ends of a perftest program over the card or over Soft-RoCE.
set -eu

if [ "$1" = rxe ]; then
	modprobe -a rdma_rxe dummy
	ip link add d0 up type dummy
	ip address add 10.9.0.1/24 dev d0
	rdma link add rxe0 type rxe netdev d0
	sleep 1
fi
shift
"$@" >/dev/null &
until ss -Hltn | grep -q 18515; do sleep 0.1; done
"$@" 127.0.0.1
